"""Shapes that tell which unknown sizes are equal.

TensorFlow gives x and attention(x) the shape [None, None, 64], which leaves open whether their sum broadcasts.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import TypeGuard

import tensorflow as tf

# An unknown size is the set of (tensor name, axis) whose sizes broadcast to it.
Size = int | frozenset[tuple[str, int]]
Shape = tuple[Size, ...]

_LIKE_FIRST_INPUT = {
    *("Identity", "StopGradient", "Snapshot", "EnsureShape", "CheckNumerics", "Cast", "BiasAdd", "ZerosLike"),
    *("Neg", "Abs", "Square", "Sqrt", "Rsqrt", "Reciprocal", "Exp", "Log", "Erf", "Erfc", "Tanh", "Sigmoid"),
    *("Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Softplus", "Softmax", "LogicalNot", "OnesLike"),
    *("Cumsum", "MatrixBandPart"),
}
_BROADCASTING = {
    *("Add", "AddV2", "AddN", "Sub", "Mul", "RealDiv", "Pow", "Maximum", "Minimum", "SquaredDifference", "SelectV2"),
    *("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual", "LogicalAnd", "LogicalOr"),
}
BATCHED_PRODUCTS = ("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")


class Shapes:
    """The shape of every tensor of a graph, or None where even the rank is unknown."""

    def __init__(self, operations: Sequence[tf.Operation]) -> None:
        self._shapes: dict[str, Shape] = {}
        for tensor in (tensor for operation in operations for tensor in operation.outputs):
            if tensor.shape.rank is not None:
                inferred = None if tensor.shape.is_fully_defined() else self._infer(tensor.op)
                if inferred is None or len(inferred) != tensor.shape.rank:
                    inferred = [None] * tensor.shape.rank
                self._shapes[tensor.name] = tuple(
                    known if known is not None else size if _is_size(size) else frozenset({(tensor.name, axis)})
                    for axis, (known, size) in enumerate(zip(tensor.shape, inferred, strict=True))
                )

    def of(self, tensor: tf.Tensor) -> Shape | None:
        return self._shapes.get(tensor.name)

    def _infer(self, op: tf.Operation) -> Sequence[Size | None] | None:
        inputs = [shape for tensor in op.inputs if (shape := self.of(tensor)) is not None]
        if not inputs or len(inputs) < len(op.inputs):
            return None
        first = inputs[0]
        if op.type in _LIKE_FIRST_INPUT:
            return first
        if op.type in _BROADCASTING:
            return _broadcast(*inputs)
        if op.type == "MatMul":
            return first[op.get_attr("transpose_a")], inputs[1][not op.get_attr("transpose_b")]
        if op.type in BATCHED_PRODUCTS:
            rows, columns = first[-2:][op.get_attr("adj_x")], inputs[1][-2:][not op.get_attr("adj_y")]
            return *_broadcast(first[:-2], inputs[1][:-2]), rows, columns
        if op.type == "Einsum":
            return _einsum(op.get_attr("equation").decode(), inputs)
        if op.type in ("Reshape", "BroadcastTo"):
            return self._elements(op.inputs[1])
        if op.type == "Fill":
            return self._elements(op.inputs[0])
        if op.type == "Range" and (integers(op.inputs[0]), integers(op.inputs[2])) == ([0], [1]):
            return self._elements(op.inputs[1])
        if op.type == "GatherV2" and not op.get_attr("batch_dims") and integers(op.inputs[2]) == [0]:
            return *inputs[1], *first[1:]
        if op.type in ("Transpose", "ExpandDims", "Mean", "Sum", "Max") and (axes := integers(op.inputs[1])):
            if op.type == "Transpose":
                return [first[axis] for axis in axes]
            if op.type == "ExpandDims":
                place = axes[0] % (len(first) + 1)
                return *first[:place], 1, *first[place:]
            reduced = {axis % len(first) for axis in axes}
            if op.get_attr("keep_dims"):
                return [1 if axis in reduced else size for axis, size in enumerate(first)]
            return [size for axis, size in enumerate(first) if axis not in reduced]
        return None

    def _elements(self, tensor: tf.Tensor) -> Sequence[Size | None] | None:
        """The values of an integer scalar or vector that is put together from shapes."""
        if tensor.shape.rank not in (0, 1) or not tensor.shape.is_fully_defined():
            return None
        if (values := integers(tensor)) is not None:
            return values
        op = tensor.op
        if op.type == "Shape":
            return self.of(op.inputs[0])
        if op.type == "Identity":
            return self._elements(op.inputs[0])
        if op.type in ("Pack", "ConcatV2"):
            parts = [self._elements(part) for part in op.inputs[: op.get_attr("N")]]
            return None if None in parts else [size for part in parts for size in part or ()]
        if op.type in ("GatherV2", "StridedSlice", "Unpack") and (whole := self._elements(op.inputs[0])):
            if op.type == "Unpack":
                return [whole[tensor.value_index]]
            picked = integers(op.inputs[1]) if op.type == "GatherV2" else _sliced(op, len(whole))
            if picked is not None and all(-len(whole) <= index < len(whole) for index in picked):
                return [whole[index] for index in picked]
        return [None] * tensor.shape.num_elements()


def integers(tensor: tf.Tensor) -> list[int] | None:
    """The values of a constant integer tensor."""
    value = tf.get_static_value(tensor)
    return None if value is None else [int(element) for element in value.flat]


def _is_size(size: Size | None) -> TypeGuard[Size]:
    return size is not None and size != -1  # Reshape's "whatever is left"


def _sliced(op: tf.Operation, length: int) -> Sequence[int] | None:
    begin, end, step = (integers(tensor) for tensor in op.inputs[1:])
    if not (begin and end and step) or op.get_attr("ellipsis_mask") or op.get_attr("new_axis_mask"):
        return None
    if op.get_attr("shrink_axis_mask"):
        return begin
    start, stop = None if op.get_attr("begin_mask") else begin[0], None if op.get_attr("end_mask") else end[0]
    return range(length)[start : stop : step[0]]


def _join(a: Size, b: Size) -> Size:
    if a == 1 or b == 1:
        return b if a == 1 else a
    return a if isinstance(a, int) else b if isinstance(b, int) else a | b


def _broadcast(*shapes: Shape) -> Shape:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(functools.reduce(_join, column) for column in columns)[::-1]


def _einsum(equation: str, inputs: Sequence[Shape]) -> Shape:
    operands, result = equation.replace("...", ".").split("->")
    sizes: dict[str, Shape] = {}
    for labels, shape in zip(operands.split(","), inputs, strict=True):
        remaining = iter(shape)
        for label in labels:
            count = len(shape) - len(labels) + 1 if label == "." else 1
            sizes[label] = _broadcast(sizes.get(label, ()), tuple(itertools.islice(remaining, count)))
    return tuple(size for label in result for size in sizes.get(label, ()))
