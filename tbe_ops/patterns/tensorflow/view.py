"""A GraphDef in the patterns' vocabulary. An output that no translation gives a step counts as "other"."""

from typing import Any

import numpy as np
import tensorflow as tf

from tbe_ops.patterns.graph import FLOATS, OUR_TYPES, Graph, Origin, Tensor, einsum_product, like, reduction
from tbe_ops.patterns.tensorflow.constants import attribute, constant
from tbe_ops.patterns.tensorflow.shapes import BATCHED_PRODUCTS, Shapes, integers

_BINARY = {"Add": "add", "AddV2": "add", "AddN": "add", "Sub": "sub", "Mul": "mul", "RealDiv": "div"}
_UNARY = {
    **{name: name.lower() for name in ("Neg", "Erf", "Erfc", "Tanh", "Sigmoid")},
    **dict.fromkeys(("Cast", "Identity", "StopGradient", "Snapshot"), "cast"),
    **dict.fromkeys(("Reshape", "Squeeze", "ExpandDims"), "reshape"),
    "Shape": "shape",
}
_EXPONENTS = {"Square": 2, "Sqrt": 0.5, "Rsqrt": -0.5, "Reciprocal": -1, "Inv": -1}


class TensorFlowGraph(Graph):
    def __init__(self, graph: tf.Graph) -> None:
        operations = graph.get_operations()
        self._shapes = Shapes(operations)
        super().__init__(self._shapes.resolver)
        self._tensors = {each.name: self._tensor(each) for op in operations for each in op.outputs}
        waiters: dict[str, list[Origin]] = {op.name: [] for op in operations}
        for op in operations:
            origin = Origin(op, op.name, op.type, waits=bool(op.control_inputs), awaited_by=waiters[op.name])
            for awaited in op.control_inputs:
                waiters[awaited.name].append(origin)
            inputs, outputs = ([self._tensors[each.name] for each in side] for side in (op.inputs, op.outputs))
            if op.type == "Split":  # its axis comes first
                self._split(origin, inputs[1], integers(op.inputs[0]), outputs)
            elif inputs and outputs and inputs[0].dtype in FLOATS:
                self._translate(origin, inputs, outputs)
            if op.type != "IdentityN" or not any(each.step for each in outputs):
                for output in [each for each in outputs if not each.step] if outputs else [Tensor(None, None)]:
                    self.add(origin, "other", inputs, output)
                    output.is_fixed &= not op.type.startswith("Placeholder")

    def weights(self, tensor: Tensor) -> np.ndarray | None:
        if tensor.value is None:
            return None
        op = tensor.value.op
        return tf.make_ndarray(op.get_attr("value")) if op.type == "Const" else constant(tensor.value)

    def _tensor(self, value: tf.Tensor) -> Tensor:
        array = constant(value) if value.dtype.is_floating and value.shape.num_elements() == 1 else None
        number = float(array.item()) if array is not None and np.isfinite(array).all() else None
        return Tensor(value.dtype.name, self._shapes.of(value), value, number)

    def _translate(self, origin: Origin, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        op, x, y = origin.node, inputs[0], outputs[0]

        def step(kind: str, *operands: Tensor, into: Tensor = y, **attributes: Any) -> Tensor:
            return self.add(origin, kind, operands, into, **attributes)

        match op.type:
            case "Reshape" if norm := self._rows_normalised(op.inputs[0], y):
                step("normalise", norm[0], centre=True, axes=[-1], epsilon=norm[1])
            case name if name in _UNARY:
                step(_UNARY[name], x)
            case name if name in _BINARY and len(inputs) == 2:
                step(_BINARY[name], *inputs)
            case name if name in _EXPONENTS:
                step("power", x, exponent=_EXPONENTS[name])
            case name if name in ("MatMul", "Einsum", *BATCHED_PRODUCTS) and len(inputs) == 2:
                step("matmul", *inputs, **_product(op))
            case name if name in OUR_TYPES and not ("absent" in op.node_def.attr and _has_gap(op)):
                given = {each.name: attribute(op, each.name) for each in OUR_TYPES[name].attributes}
                self.add_ours(origin, inputs, y, given)
            case "IdentityN":  # holds a custom gradient's operands, as in tf.nn.silu
                for operand, output in zip(inputs, outputs, strict=True):
                    if output.value.consumers():
                        step("cast", operand, into=output)
            case "BiasAdd" if op.get_attr("data_format") == b"NHWC":
                step("add", *inputs)
            case "SquaredDifference":
                step("power", step("sub", *inputs, into=like(y)), exponent=2)
            case "Pow" if inputs[1].number is not None and x.rank == y.rank:
                step("power", x, exponent=inputs[1].number)
            case "Relu":
                step("at_least", x, bound=0)
            case "Maximum":
                data, bound = sorted(inputs, key=lambda each: each.number is not None)
                if bound.number is not None and data.rank == y.rank:
                    step("at_least", data, bound=bound.number)
            case "Mean" | "Sum":
                if found := reduction(x, integers(op.inputs[1]), op.get_attr("keep_dims"), is_sum=op.type == "Sum"):
                    step("mean", x, **found)
            case "Transpose" if order := integers(op.inputs[1]):
                step("transpose", x, order=[axis % len(order) for axis in order])
            case "ConcatV2" if x.rank and (axis := integers(op.inputs[-1])):
                step("concat", *inputs[:-1], axis=axis[0] % x.rank)
            case "Pack" if y.shape:
                axis = op.get_attr("axis") % len(y.shape)
                shape = (*y.shape[:axis], 1, *y.shape[axis + 1 :])
                step("concat", *(step("reshape", each, into=Tensor(y.dtype, shape)) for each in inputs), axis=axis)
            case "Unpack" if x.rank:
                for place, part in enumerate(outputs):
                    step("pick", x, into=part, axis=op.get_attr("axis") % x.rank, positions=[place])
            case "StridedSlice":
                step("pick", x, **_strided(op, x))
            case "SplitV":
                self._split(origin, x, integers(op.inputs[2]), outputs)

    def _rows_normalised(self, flat: tf.Tensor, y: Tensor) -> tuple[Tensor, float] | None:
        """x and epsilon, where Keras 2 has made each row of x a channel for a batch norm's kernel."""
        norm = flat.op
        if not norm.type.startswith("FusedBatchNorm") or "Grad" in norm.type or flat.value_index:
            return None
        channels, scale, offset, *_ = norm.inputs
        if channels.op.type != "Reshape" or norm.control_inputs or channels.op.control_inputs:
            return None
        x, shape = self._tensors[channels.op.inputs[0].name], self._tensors[channels.name].shape or ()
        is_plain = norm.get_attr("is_training") and norm.get_attr("data_format") == b"NCHW"
        has_rows = x.shape and x.shape == y.shape and shape[:1] + shape[2:] == (1, x.shape[-1], 1)
        is_bare = _is_full_of(1, scale) and _is_full_of(0, offset)
        return (x, norm.get_attr("epsilon")) if is_plain and has_rows and is_bare else None

    def _split(self, origin: Origin, x: Tensor, axes: list[int] | None, parts: list[Tensor]) -> None:
        if not axes or not x.rank:
            return
        axis, start = axes[0] % x.rank, 0
        lengths = [part.shape and part.shape[axis] for part in parts]
        known = [length for length in lengths if isinstance(length, int)]
        for place, part in enumerate(parts):
            positions = range(start, start := start + known[place]) if known == lengths else None
            self.add(origin, "pick", [x], part, axis=axis, positions=positions)


def _is_full_of(number: float, tensor: tf.Tensor) -> bool:
    array = constant(tensor.op.inputs[1] if tensor.op.type == "Fill" else tensor)
    return array is not None and bool((array == number).all())


def _has_gap(op: tf.Operation) -> bool:
    return any(place < len(op.inputs) for place in op.get_attr("absent"))


def _product(op: tf.Operation) -> dict[str, Any]:
    if op.type == "Einsum":
        return einsum_product(op.get_attr("equation").decode())
    first, second = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    return (
        {"fault": f"{op.name} transposes its first operand"}
        if op.get_attr(first)
        else {"transpose_w": op.get_attr(second)}
    )


def _strided(op: tf.Operation, x: Tensor) -> dict[str, Any]:
    """The axis and the positions, if it cuts one axis and keeps the others whole."""
    unknown = {"axis": None, "positions": None}
    begins, ends, strides = (integers(each) for each in op.inputs[1:])
    if not (x.shape and begins and ends and strides) or op.get_attr("new_axis_mask"):
        return unknown
    cuts, axis = [], 0
    for place, (begin, end, stride) in enumerate(zip(begins, ends, strides, strict=True)):
        is_set = {
            name: op.get_attr(f"{name}_mask") >> place & 1 for name in ("begin", "end", "ellipsis", "shrink_axis")
        }
        if is_set["ellipsis"]:
            axis += len(x.shape) - len(begins)
        elif is_set["shrink_axis"]:
            cuts.append((axis, slice(begin, begin + 1 or None)))
        elif not (is_set["begin"] and is_set["end"] and stride == 1):
            cuts.append((axis, slice(None if is_set["begin"] else begin, None if is_set["end"] else end, stride)))
        axis += 1
    if len(cuts) != 1 or not isinstance(size := x.shape[cuts[0][0]], int):
        return unknown
    return {"axis": cuts[0][0], "positions": range(size)[cuts[0][1]]}
