"""The contents of the small integer tensors with which a graph computes shapes and bounds at run time."""

import math
from typing import Any

import numpy as np
import sympy
from onnxscript import ir

from tbe_ops.patterns.onnx.values import FLOATS, SMALL, Value, attribute, constant, dtype, integers, operands, sizes

_ENDLESS = 2**31 - 1  # exporters write this, or more, for "to the end"
_REARRANGING = ("Identity", "Cast", "CastLike", "Reshape", "Squeeze", "Unsqueeze")
_ELEMENTWISE = {
    "Add": sympy.Add,
    "Sub": lambda a, b: a - b,
    "Mul": sympy.Mul,
    "Div": lambda a, b: sympy.floor(a / b) if a.is_nonnegative and b.is_positive else _any_integer(),
    "Equal": lambda a, b: _any_integer() if (same := (a - b).is_zero) is None else sympy.Integer(same),
    "Where": lambda condition, a, b: a if condition == 1 else b if condition == 0 else _any_integer(),
}


def _any_integer() -> Any:
    return sympy.Dummy(integer=True)


def elements(value: Value) -> np.ndarray | None:
    """SymPy expressions, if `value` is a small tensor of integers. Those that depend on data are symbols."""
    if "elements" not in value.meta:
        if (shape := _small_shape(value)) is None or dtype(value) not in ("int32", "int64", "bool"):
            return None
        array = constant(value)
        items = [
            _any_integer() if array is None else sympy.Integer(int(array.flat[i])) for i in range(math.prod(shape))
        ]
        value.meta["elements"] = np.array(items, object).reshape(shape)
    return value.meta["elements"]


def slices(node: ir.Node) -> dict[int, tuple[Any, Any, Any]] | None:
    """A Slice's start, end and step by axis. For a positive step the bounds are within the axis, or None if unknown."""
    x, *given = operands(node, 5)
    shape, axes = sizes(x), integers(node, "axes", 3)
    starts, ends, _, steps = (None if value is None else elements(value) for value in given)
    if not shape or axes is None or starts is None or ends is None or (steps is None and given[3] is not None):
        return None
    strides = [sympy.Integer(1)] * starts.size if steps is None else steps.flat
    result = {}
    for axis, start, end, step in zip(axes or range(starts.size), starts.flat, ends.flat, strides, strict=True):
        result[axis % len(shape)] = _clamped(start, shape[axis]), _clamped(end, shape[axis]), step
    return result


def _clamped(bound: Any, size: Any) -> Any:
    if bound.is_Integer and bound >= _ENDLESS:
        return size
    if bound.is_nonnegative:
        return sympy.Min(bound, size)
    return sympy.Max(size + bound, 0) if bound.is_negative else None


def evaluate(node: ir.Node) -> None:
    """Work out the contents of the node's output, if it is small and they follow from shapes and constants."""
    output = node.outputs[0]
    if (shape := _small_shape(output)) is None or not node.inputs:
        return
    if dtype(output) in FLOATS:
        if node.op_type in _REARRANGING and (array := constant(operands(node)[0])) is not None:
            output.meta["constant"] = array.astype(output.meta["dtype"].numpy()).reshape(shape)
    elif dtype(output) == "int64" or node.op_type == "Equal":
        result = _contents(node, shape)
        if result is None:
            return
        output.meta["elements"] = result = np.array(result, object).reshape(shape)
        if all(item.is_Integer for item in result.flat):
            output.meta["constant"] = result.astype(output.meta["dtype"].numpy())


def _small_shape(value: Value) -> list[int] | None:
    shape = sizes(value)
    if shape is None or not all(size.is_Integer and 0 <= size <= SMALL for size in shape) or math.prod(shape) > SMALL:
        return None
    return [int(size) for size in shape]


def _contents(node: ir.Node, shape: list[int]) -> Any:
    inputs = operands(node)
    if node.op_type == "Shape":
        whole = sizes(inputs[0])
        return whole and whole[attribute(node, "start", 0) : attribute(node, "end")]
    if node.op_type == "ConstantOfShape":
        return [sympy.Integer(attribute(node, "value").numpy().item())] * math.prod(shape)
    arrays: list[Any] = [elements(value) for value in inputs if value is not None]
    if any(array is None for array in arrays):
        return None
    if node.op_type in _REARRANGING:
        return arrays[0]
    if node.op_type in _ELEMENTWISE:
        return np.frompyfunc(_ELEMENTWISE[node.op_type], len(arrays), 1)(*arrays)
    if node.op_type == "Concat":
        return np.concatenate(arrays, attribute(node, "axis"))
    if node.op_type == "Gather" and (indices := constant(inputs[1])) is not None:
        return np.take(arrays[0], indices, attribute(node, "axis", 0))
    if node.op_type == "Slice" and arrays[0].ndim == 1 and (bounds := slices(node)):
        is_known = all(bound is not None and bound.is_Integer for bound in bounds[0])
        return arrays[0][slice(*bounds[0])] if is_known and bounds[0][2] > 0 else None
    return None
