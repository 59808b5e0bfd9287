"""The contents of values that follow from constants and shapes. They are only known: the graph is not changed."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy
from onnxscript import ir

from tbe_ops.patterns import LARGEST_FOLDED
from tbe_ops.patterns.onnx.values import SMALL, Value, attribute, constant, dtype, integers, operands, sizes
from tbe_ops.patterns.sizes import any_integer, bounded, clamped, equal, floor_quotient, larger, smaller

_INTEGERS = ("int32", "int64", "bool")
_CARRIERS = ("float32", "float64")  # tf2onnx passes shapes through them, which is exact below 2^24
_REARRANGING = ("Identity", "Cast", "CastLike", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": lambda a, b: bounded(a + b),
    "Sub": lambda a, b: bounded(a - b),
    "Mul": lambda a, b: bounded(a * b),
    "Neg": lambda a: bounded(-a),
    "Div": lambda a, b: floor_quotient(a, b) if a.is_nonnegative else any_integer(),
    "Min": lambda *items: functools.reduce(smaller, items),
    "Max": lambda *items: functools.reduce(larger, items),
    "Equal": equal,
    "Where": lambda condition, a, b: a if condition == 1 or a == b else b if condition == 0 else any_integer(),
}
# Their results depend on their operands alone, and cost no more than the elements read and written.
_FOLDABLE = {
    *_REARRANGING,
    *_ELEMENTWISE,
    *("Concat", "ConstantOfShape", "Expand", "Gather", "Range", "Slice", "Split", "Tile", "Transpose"),
    *("Abs", "Ceil", "Cos", "Exp", "Floor", "Log", "Mod", "Pow", "Reciprocal", "Sin", "Sqrt", "Sum", "Tanh"),
    *("And", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", "Or", "ReduceProd", "ReduceSum"),
}


def folded(value: Value) -> np.ndarray | None:
    """A stored or computed tensor that no input can change, unless it is large."""
    tensor = value.meta.get("tensor")
    return constant(value) if tensor is None else np.array(tensor.numpy())


def remember(value: Value, tensor: Any) -> None:
    """Note that `value` is always this tensor of ONNX's IR."""
    if tensor.size <= LARGEST_FOLDED and tensor.dtype != ir.DataType.STRING:
        value.meta["tensor"] = tensor
        if tensor.size <= SMALL:
            value.meta["constant"] = folded(value)


def fold(node: ir.Node, opset: int, most: int) -> int:
    """Compute the outputs if the operands are constant, and return their number of elements: at most `most`."""
    inputs = [value for value in operands(node) if value is not None]
    if node.op_type not in _FOLDABLE or "tensor" in node.outputs[0].meta:
        return 0
    needed = inputs[:1] if node.op_type == "CastLike" else inputs
    shapes = [_known_shape(value, LARGEST_FOLDED) for value in node.outputs]
    if None in shapes or not all("tensor" in value.meta for value in needed):
        return 0
    if (count := sum(math.prod(shape or ()) for shape in shapes)) > most:
        return 0
    from onnx.reference import ReferenceEvaluator  # slow to import, and many models need none

    feeds = {v.name: folded(v) if v in needed else np.zeros((), v.meta["dtype"].numpy()) for v in inputs}
    with warnings.catch_warnings(), np.errstate(all="raise", under="ignore"):
        warnings.simplefilter("ignore")
        results = ReferenceEvaluator(ir.serde.serialize_node(node), opsets={"": opset}).run(None, feeds)
    for value, shape, result in zip(node.outputs, shapes, map(np.asarray, results), strict=True):
        if (result.shape, result.dtype.name) == (shape, dtype(value)):
            value.meta.pop("elements", None)
            remember(value, ir.Tensor(result))
    return count


def elements(value: Value) -> np.ndarray | None:
    """SymPy expressions, if `value` is a small tensor of integers. Those that depend on data are symbols."""
    return whole_numbers(value) if dtype(value) in _INTEGERS else None


def whole_numbers(value: Value) -> np.ndarray | None:
    if "elements" not in value.meta:
        shape, array = _known_shape(value, SMALL), constant(value)
        is_carried = dtype(value) in _CARRIERS and array is not None and all(x.is_integer() for x in array.flat)
        if shape is None or not (dtype(value) in _INTEGERS or is_carried):
            return None
        items = [any_integer() if array is None else sympy.Integer(int(array.flat[i])) for i in range(math.prod(shape))]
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
        result[axis % len(shape)] = clamped(start, shape[axis]), clamped(end, shape[axis]), step
    return result


def evaluate(node: ir.Node) -> None:
    """Work out the node's outputs, if they are small and computed from shapes."""
    shapes, kind = [_known_shape(value, SMALL) for value in node.outputs], dtype(node.outputs[0])
    if None in shapes or not node.inputs:
        return
    if kind in _CARRIERS:
        is_exact = node.op_type not in (*_ELEMENTWISE, "ReduceProd") and constant(operands(node)[0]) is None
        is_exact |= node.op_type == "Concat"
    else:
        is_exact = kind in _INTEGERS and (kind != "bool" or node.op_type == "Equal")
    if not is_exact or (contents := _contents(node, shapes[0] or ())) is None:
        return
    parts = contents if node.op_type == "Split" else [contents]
    limit = {"int64": 2**63, "int32": 2**31}.get(str(kind), 2**24)
    for value, shape, part in zip(node.outputs, shapes, parts, strict=True):
        result = np.array(part, object).reshape(shape or ())
        if all(-limit <= item < limit for item in result.flat if item.is_Integer):
            value.meta["elements"] = result
            if all(item.is_Integer for item in result.flat):
                remember(value, ir.Tensor(result.astype(kind)))


def _known_shape(value: Value, most: int) -> tuple[int, ...] | None:
    shape = sizes(value)
    if shape is None or not all(size.is_Integer and 0 <= size.p <= most for size in shape):
        return None
    return tuple(map(int, shape)) if math.prod(map(int, shape)) <= most else None


def _contents(node: ir.Node, shape: tuple[int, ...]) -> Any:
    inputs = operands(node)
    if node.op_type in ("Shape", "Size"):
        if (whole := sizes(inputs[0])) is not None and node.op_type == "Size":
            return bounded(sympy.Mul(*whole))
        return whole and whole[attribute(node, "start", 0) : attribute(node, "end")]
    if node.op_type == "ConstantOfShape" and "value" in node.attributes and dtype(node.outputs[0]) in _INTEGERS:
        return [sympy.Integer(attribute(node, "value").numpy().item())] * math.prod(shape)
    arrays: list[Any] = [whole_numbers(value) for value in inputs if value is not None]
    if any(array is None for array in arrays):
        return None
    if node.op_type in _REARRANGING:
        return arrays[0]
    if node.op_type in _ELEMENTWISE and dtype(inputs[-1]) in _INTEGERS:
        return np.frompyfunc(_ELEMENTWISE[node.op_type], len(arrays), 1)(*arrays)
    if node.op_type == "ReduceProd" and math.prod(shape) == 1:
        return bounded(sympy.Mul(*arrays[0].flat))
    if node.op_type == "Expand":
        return np.broadcast_to(arrays[0], shape)
    if node.op_type == "Concat":
        return np.concatenate(arrays, attribute(node, "axis"))
    if node.op_type == "Split" and arrays[0].ndim == 1:
        return np.split(arrays[0], np.cumsum([int((sizes(value) or ())[0]) for value in node.outputs])[:-1])
    if node.op_type == "Gather" and (indices := constant(inputs[1])) is not None:
        return np.take(arrays[0], indices, attribute(node, "axis", 0))
    if node.op_type == "Slice" and arrays[0].ndim == 1 and (bounds := slices(node)):
        is_known = all(bound is not None and bound.is_Integer for bound in bounds[0])
        return arrays[0][slice(*bounds[0])] if is_known and bounds[0][2] > 0 else None
    return None
