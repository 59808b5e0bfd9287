"""The shapes of outputs where ONNX's own inference loses a size, or does not know the operator."""

import math
from collections.abc import Callable

import sympy
from onnxscript import ir

from tbe_ops.patterns.onnx.shape_arithmetic import elements, slices, whole_numbers
from tbe_ops.patterns.onnx.values import Value, attribute, integers, operands, sizes
from tbe_ops.patterns.sizes import SymbolicShape, broadcast_shapes, joined, reshaped, steps, unknown, windows

Description = tuple[ir.DataType | None, SymbolicShape | None]  # of an output; a size may be None too

_BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "Mean", "Sum", "Where"),
    *("And", "Or", "Xor", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"),
)
# ONNX Runtime's operators, with the outputs that are like their first input.
_LIKE_FIRST_INPUT = {
    **dict.fromkeys([("", "LayerNormalization"), ("", "SimplifiedLayerNormalization")], (0,)),
    ("", "Erfc"): (0,),  # tf2onnx's
    **{("com.microsoft", name): (0,) for name in ("BiasGelu", "FastGelu", "Gelu", "QuickGelu", "RotaryEmbedding")},
    **{("com.microsoft", f"Skip{kind}LayerNormalization"): (0, 3) for kind in ("", "Simplified")},
}


def vendor_outputs(node: ir.Node) -> list[Description]:
    """For the nodes that ONNX Runtime's optimiser writes."""
    x, *others = operands(node, 3)
    if x is None:
        return []
    dtype, shape = x.meta.get("dtype"), sizes(x)
    if node.domain == "" and node.op_type.endswith("LayerNormalization"):
        dtype = others[0].meta.get("dtype")  # unlike the standard node, these give their scale's
    if places := _LIKE_FIRST_INPUT.get((node.domain, node.op_type)):
        return [(dtype, shape) if place in places else (None, None) for place in range(len(node.outputs))]
    if node.domain != "com.microsoft" or not shape:
        return []
    if node.op_type == "EmbedLayerNormalization":
        return [(others[1].meta.get("dtype"), (*shape, _shape(others[1])[-1]))]
    if node.op_type == "FusedMatMul" and not any(attribute(node, f"transBatch{name}") for name in "AB"):
        a, b, (flips_a, flips_b) = shape, _shape(others[0]), (bool(attribute(node, f"trans{name}")) for name in "AB")
        are_matrices = min(len(a), len(b)) > 1
        return [(dtype, (*broadcast_shapes(a[:-2], b[:-2]), a[flips_a - 2], b[-1 - flips_b]) if are_matrices else None)]
    if node.op_type == "MatMulNBits":
        width = sympy.Integer(attribute(node, "N"))
    elif node.op_type == "Attention":
        given = attribute(node, "qkv_hidden_sizes")
        width = sympy.Integer(given[2]) if given else _shape(others[0])[-1] / 3
    elif node.op_type == "GroupQueryAttention":  # without a key, the query holds all three
        heads = attribute(node, "num_heads")
        width = shape[-1] * heads / (heads + (2 * attribute(node, "kv_num_heads") if others[0] is None else 0))
    elif node.op_type == "MultiHeadAttention" and len(shape) == 3 and others[1] is not None:
        value = _shape(others[1])
        width = value[2] if len(value) == 3 else value[1] * value[3]
    else:
        return []
    return [(dtype, (*shape[:-1], width))]


def _shape(value: Value) -> SymbolicShape:
    return sizes(value) or ()


def _listed(value: Value) -> SymbolicShape | None:
    """The contents of a shape operand."""
    found = elements(value)
    return None if found is None else tuple(found.flat)


def _elementwise(node: ir.Node, found: SymbolicShape | None) -> SymbolicShape:
    return broadcast_shapes(*map(_shape, operands(node)))


def _matmul(node: ir.Node, found: SymbolicShape | None) -> SymbolicShape | None:
    left, right = map(_shape, operands(node)[:2])
    return (*broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1]) if min(len(left), len(right)) > 1 else None


def _reshape(node: ir.Node, found: SymbolicShape | None) -> SymbolicShape | None:
    x, shape = operands(node)
    if (wanted := _listed(shape)) is None:
        return None
    before, copies_zero = _shape(x), not attribute(node, "allowzero")
    after = [size if size.is_positive or size.is_Integer else unknown() for size in wanted]  # it may be 0 or -1
    return reshaped(before, [before[i] if size == 0 and copies_zero else size for i, size in enumerate(after)])


def _flatten(node: ir.Node, found: SymbolicShape | None) -> SymbolicShape:
    shape, axis = _shape(operands(node)[0]), attribute(node, "axis", 1)
    return sympy.Mul(*shape[:axis]), sympy.Mul(*shape[axis:])


def _expand(node: ir.Node, found: SymbolicShape | None) -> SymbolicShape | None:
    x, shape = operands(node)
    wanted = _listed(shape)
    return wanted and broadcast_shapes(_shape(x), wanted)


def _tile(node: ir.Node, found: SymbolicShape | None) -> SymbolicShape | None:
    x, repeats = operands(node)
    counts = _listed(repeats)
    return counts and tuple(size * count for size, count in zip(_shape(x), counts, strict=True))


def _range(node: ir.Node, found: SymbolicShape | None) -> SymbolicShape | None:
    bounds = map(whole_numbers, operands(node))  # Keras counts positions in floats
    start, limit, step = (None if array is None else array.item() for array in bounds)
    count = None if step is None else steps(start, limit, step)
    return None if count is None else (count,)


def _slice(node: ir.Node, found: SymbolicShape | None) -> SymbolicShape | None:
    if (bounds := slices(node)) is None:
        return None
    result = list(_shape(operands(node)[0]))
    for axis, (start, end, step) in bounds.items():
        count = steps(start, end, step)
        result[axis] = found[axis] if count is None and found else count
    return tuple(result)


def _pad(node: ir.Node, found: SymbolicShape | None) -> SymbolicShape | None:
    x, pads = operands(node)[:2]
    shape, widths = _shape(x), _listed(pads)
    if widths is None or integers(node, "axes", 3) != []:
        return None
    return tuple(size + widths[axis] + widths[axis + len(shape)] for axis, size in enumerate(shape))


def _sliding(node: ir.Node, found: SymbolicShape | None) -> SymbolicShape | None:
    """A convolution or a pooling."""
    spatial = _shape(operands(node)[0])[2:]
    kernel = attribute(node, "kernel_shape") or _shape(operands(node)[1])[2:]
    if not found or attribute(node, "ceil_mode") or not sympy.sympify(math.prod(kernel)).is_Integer:
        return None
    rank, is_same = len(spatial), attribute(node, "auto_pad", "").startswith("SAME")
    pads, strides = attribute(node, "pads", [0] * 2 * rank), attribute(node, "strides", [1] * rank)
    spans = [(int(k) - 1) * gap + 1 for k, gap in zip(kernel, attribute(node, "dilations", [1] * rank), strict=True)]
    paddings = [None if is_same else pads[axis] + pads[axis + rank] for axis in range(rank)]
    return (*found[:2], *map(windows, spatial, spans, strides, paddings))


# Each is given what ONNX found, and may give None to accept that. The ranks of the node's inputs are known.
RULES: dict[str, Callable[[ir.Node, SymbolicShape | None], SymbolicShape | None]] = {
    **dict.fromkeys(_BROADCASTING, _elementwise),
    **dict.fromkeys(("AveragePool", "Conv", "MaxPool"), _sliding),
    "Concat": lambda node, found: joined(list(map(_shape, operands(node))), attribute(node, "axis")),
    "ConstantOfShape": lambda node, found: _listed(operands(node)[0]),
    "Expand": _expand,
    "Flatten": _flatten,
    "MatMul": _matmul,
    "MatMulInteger": _matmul,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Tile": _tile,
}
