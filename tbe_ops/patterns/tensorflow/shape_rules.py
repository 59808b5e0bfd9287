"""For each kind of TensorFlow node, the shapes of its outputs, and their values where they are computed from shapes."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import tensorflow as tf

from tbe_ops.core.declarations import UNKNOWN, Declaration, Sizes, attributes_from_node, packaged_declarations
from tbe_ops.patterns import sizes
from tbe_ops.patterns.sizes import ONE, Size, SymbolicShape, bounded, broadcast_shapes
from tbe_ops.patterns.tensorflow.constants import attribute, constant

_Found = Sequence[Size | None] | None  # None for a size, or a shape, that is not known

_LIKE_FIRST_INPUT = (
    *("Identity", "StopGradient", "Snapshot", "EnsureShape", "CheckNumerics", "PreventGradient", "Cast", "BiasAdd"),
    *("Neg", "Abs", "Square", "Sqrt", "Rsqrt", "Reciprocal", "Inv", "Exp", "Expm1", "Log", "Log1p", "Erf", "Erfc"),
    *("Sin", "Cos", "Tanh", "Sigmoid", "Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Softplus", "Softsign"),
    *("Softmax", "LogSoftmax", "LogicalNot", "IsNan", "IsInf", "IsFinite", "Floor", "Ceil", "Round", "Sign"),
    *("OnesLike", "ZerosLike", "Cumsum", "MatrixBandPart", "ReverseV2", "Roll", "ClipByValue", "AddN"),
    *("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3", "FakeQuantWithMinMaxVars", "Enter"),
)
_BROADCASTING = (
    *("Add", "AddV2", "Sub", "Mul", "RealDiv", "Div", "DivNoNan", "FloorDiv", "FloorMod", "Pow", "Maximum", "Minimum"),
    *("SquaredDifference", "SelectV2", "Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"),
    *("LogicalAnd", "LogicalOr"),
)
_ARITHMETIC: dict[str, Callable[[Size, Size], Size]] = {
    **dict.fromkeys(("Add", "AddV2"), lambda a, b: bounded(a + b)),
    "Sub": lambda a, b: bounded(a - b),
    "Mul": lambda a, b: bounded(a * b),
    "FloorDiv": sizes.floor_quotient,
    "Minimum": sizes.smaller,
    "Maximum": sizes.larger,
}
_OURS = {each.op_type: each for each in packaged_declarations().values()}


@dataclass(frozen=True)
class Node:
    """An operation, with what is known of its inputs. A rule may raise where it needs more than that."""

    op: tf.Operation
    shapes: Sequence[Any]  # None for an unknown rank
    elements_of: Callable[[tf.Tensor], SymbolicShape | None]

    def __getitem__(self, name: str) -> Any:
        return attribute(self.op, name)

    def elements(self, place: int) -> SymbolicShape:
        if (found := self.elements_of(self.op.inputs[place])) is None:
            raise LookupError(place)
        return found

    def integers(self, place: int) -> list[int]:
        if (found := constant(self.op.inputs[place])) is None:
            raise LookupError(place)
        return [int(item) for item in found.flat]


def output_shapes(node: Node) -> Sequence[_Found]:
    """Of the first outputs."""
    kind, count = node.op.type, len(node.op.outputs)
    if kind in _RULES:
        return [_RULES[kind](node)]
    if kind in _OURS:
        return _declared(node, _OURS[kind])
    if kind == "IdentityN":
        return node.shapes
    if kind == "Switch":
        return [node.shapes[0]] * count
    if kind == "Merge" and len(set(node.shapes)) == 1:
        return node.shapes[:1]
    if kind == "Unpack":
        return [_replaced(node.shapes[0], node["axis"])] * count
    if kind == "Split":
        shape, (axis,) = node.shapes[1], node.integers(0)
        return [_replaced(shape, axis, sizes.quotient(shape[axis], sympy.Integer(count)))] * count
    if kind == "SplitV":
        shape, lengths, (axis,) = node.shapes[0], _as_sizes(node.elements(1)), node.integers(2)
        return [_replaced(shape, axis, shape[axis] - sum(lengths) - 1 if n == -1 else n) for n in lengths]
    return []


def contents(node: Node) -> Sequence[Sequence[Size]] | None:
    """The values of outputs that are scalars or short vectors."""
    op = node.op
    if op.type in ("Shape", "ShapeN"):
        return node.shapes
    if op.type == "Size":
        return [[bounded(sympy.Mul(*node.shapes[0]))]]
    if op.type in ("Identity", "StopGradient", "Cast", "Reshape", "Squeeze", "ExpandDims"):
        return [node.elements(0)]
    if op.type in ("Pack", "ConcatV2"):
        return [[item for place in range(node["N"]) for item in node.elements(place)]]
    if op.type == "Unpack":
        return [[item] for item in node.elements(0)]
    if op.type == "GatherV2":
        return [[node.elements(0)[index] for index in node.integers(1)]]
    if op.type == "Slice":
        (start,), (length,) = node.integers(1), node.integers(2)
        return [node.elements(0)[start : None if length == -1 else start + length]]
    if op.type == "StridedSlice" and not (node["ellipsis_mask"] or node["new_axis_mask"]):
        whole, ((start,), (end,), (step,)) = node.elements(0), map(node.integers, (1, 2, 3))
        if node["shrink_axis_mask"]:
            return [[whole[start]]]
        return [whole[None if node["begin_mask"] else start : None if node["end_mask"] else end : step]]
    if op.type == "Prod" and op.outputs[0].dtype.is_integer and node.integers(1):
        return [[bounded(sympy.Mul(*node.elements(0)))]]
    if op.type in _ARITHMETIC and op.outputs[0].dtype.is_integer:
        count = op.outputs[0].shape.num_elements()
        a, b = (items * (count // len(items)) for items in map(node.elements, (0, 1)))
        return [list(map(_ARITHMETIC[op.type], a, b))]
    return None


def _replaced(shape: Sequence[Size], axis: int, *new: Size) -> SymbolicShape:
    axis %= len(shape)
    return *shape[:axis], *new, *shape[axis + 1 :]


def _inserted(shape: Sequence[Size], axis: int, size: Size) -> SymbolicShape:
    axis %= len(shape) + 1
    return *shape[:axis], size, *shape[axis:]


def _as_sizes(items: Sequence[Size]) -> list[Size]:
    """For an operand in which -1 means "the rest". An item that may or may not be -1 tells nothing."""
    return [item if item.is_nonnegative or item.is_Integer else sizes.unknown() for item in items]


def _product(node: Node) -> _Found:
    a, b = node.shapes
    flips = ("transpose_a", "transpose_b") if node.op.type == "MatMul" else ("adj_x", "adj_y")
    return *broadcast_shapes(a[:-2], b[:-2]), a[-2:][node[flips[0]]], b[-2:][not node[flips[1]]]


def _einsum(node: Node) -> _Found:
    operands, result = node["equation"].replace("...", ".").split("->")
    found: dict[str, SymbolicShape] = {}
    for labels, shape in zip(operands.split(","), node.shapes, strict=True):
        remaining = iter(shape)
        for label in labels:
            own = tuple(itertools.islice(remaining, len(shape) - len(labels) + 1 if label == "." else 1))
            known = found.get(label, own)
            found[label] = broadcast_shapes(known, own) if label == "." else tuple(map(sizes.agreed, known, own))
    return [size for label in result for size in found.get(label, ())]


def _reduction(node: Node) -> _Found:
    shape = node.shapes[0]
    reduced = {axis % len(shape) for axis in node.integers(1)}
    kept = [None if axis in reduced else size for axis, size in enumerate(shape)]
    return [ONE if size is None else size for size in kept if size is not None or node["keep_dims"]]


def _squeeze(node: Node) -> _Found:
    shape = node.shapes[0]
    dropped = {axis % len(shape) for axis in node["squeeze_dims"]}
    return [size for axis, size in enumerate(shape) if axis not in dropped] if dropped else None


def _gather(node: Node) -> _Found:
    table, indices = node.shapes[:2]
    return _replaced(table, node.integers(2)[0], *indices[node["batch_dims"] :])


def _slice(node: Node) -> _Found:
    parts = zip(node.shapes[0], node.elements(1), _as_sizes(node.elements(2)), strict=True)
    return [size - start if length == -1 else length for size, start, length in parts]


def _strided_slice(node: Node) -> _Found:
    shape, (starts, ends, steps) = node.shapes[0], map(node.elements, (1, 2, 3))

    def has(mask: str, place: int) -> bool:
        return bool(node[f"{mask}_mask"] >> place & 1)

    named = sum(not (has("ellipsis", place) or has("new_axis", place)) for place in range(len(starts)))
    remaining, result = iter(shape), list[Size | None]()
    for place, (start, end, step) in enumerate(zip(starts, ends, steps, strict=True)):
        if has("ellipsis", place):
            result += itertools.islice(remaining, len(shape) - named)
        elif has("new_axis", place):
            result.append(ONE)
        elif has("shrink_axis", place):
            next(remaining)
        else:
            size = next(remaining)
            first = sympy.Integer(0) if has("begin", place) else sizes.clamped(start, size)
            result.append(sizes.steps(first, size if has("end", place) else sizes.clamped(end, size), step))
    return [*result, *remaining]


def _pad(node: Node) -> _Found:
    widths = node.integers(1)
    return [size + widths[2 * axis] + widths[2 * axis + 1] for axis, size in enumerate(node.shapes[0])]


def _sliding(node: Node) -> _Found:
    """A convolution or a pooling. TensorFlow knows the channels."""
    is_pool, layout, padding = "Pool" in node.op.type, node["data_format"], node["padding"]
    result: list[Size | None] = []
    for axis, (label, size) in enumerate(zip(layout, node.shapes[0], strict=True)):
        if label in "NC":
            result.append(size if label == "N" else None)
            continue
        window = node["ksize"][axis] if is_pool else int(node.shapes[1]["HW".index(label)])
        span = window if is_pool else (window - 1) * node["dilations"][axis] + 1
        added = sum(node["explicit_paddings"][2 * axis : 2 * axis + 2]) if padding == "EXPLICIT" else 0
        result.append(sizes.windows(size, span, node["strides"][axis], None if padding == "SAME" else added))
    return result


def _declared(node: Node, declaration: Declaration) -> list[_Found]:
    """For a node of ours."""
    stated, shapes = node.op.node_def.attr, list(node.shapes)
    for place in sorted(node["absent"] if "absent" in stated else ()):
        shapes.insert(place, None)
    given = {each.name: shape for each, shape in zip(declaration.inputs, shapes, strict=False) if shape is not None}
    attributes = attributes_from_node(declaration, {each.name: node[each.name] for each in declaration.attributes})
    numbers = {name: [int(size) if size.is_Integer else UNKNOWN for size in shape] for name, shape in given.items()}
    found = Sizes(declaration, numbers, attributes, on_chip=True)
    return [
        given.get(output.forms[0].source) or list(map(sympy.sympify, found.symbolic_shape(output.name, shapes)))
        for output in declaration.outputs
    ]


_RULES: dict[str, Callable[[Node], _Found]] = {
    **dict.fromkeys(_LIKE_FIRST_INPUT, lambda node: node.shapes[0]),
    **dict.fromkeys(_BROADCASTING, lambda node: broadcast_shapes(*node.shapes)),
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _product),
    **dict.fromkeys(("Mean", "Sum", "Prod", "Max", "Min", "All", "Any"), _reduction),
    **dict.fromkeys(("Conv2D", "DepthwiseConv2dNative", "AvgPool", "MaxPool"), _sliding),
    **dict.fromkeys(("Pad", "PadV2", "MirrorPad"), _pad),
    **dict.fromkeys(("Fill", "RandomUniform", "RandomStandardNormal"), lambda node: node.elements(0)),
    "BroadcastTo": lambda node: node.elements(1),
    "ConcatV2": lambda node: sizes.joined(node.shapes[:-1], node.integers(-1)[0]),
    "Einsum": _einsum,
    "ExpandDims": lambda node: _inserted(node.shapes[0], node.integers(1)[0], ONE),
    "GatherV2": _gather,
    "OneHot": lambda node: _inserted(node.shapes[0], node["axis"], node.elements(1)[0]),
    "Pack": lambda node: _inserted(node.shapes[0], node["axis"], sympy.Integer(node["N"])),
    "Range": lambda node: [sizes.steps(*(node.elements(place)[0] for place in range(3)))],
    "Reshape": lambda node: sizes.reshaped(node.shapes[0] or [sizes.unknown()], _as_sizes(node.elements(1))),
    "Select": lambda node: node.shapes[1],
    "Slice": _slice,
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "Tile": lambda node: [size * count for size, count in zip(node.shapes[0], node.elements(1), strict=True)],
    "Transpose": lambda node: [node.shapes[0][axis] for axis in node.integers(1)],
}
