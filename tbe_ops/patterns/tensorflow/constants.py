"""The values of tensors that follow from constants and shapes. They are only known: the graph is not changed."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from tbe_ops.patterns import FOLDING_BUDGET, LARGEST_FOLDED

_COPIES = ("Identity", "StopGradient", "Snapshot")
# Their results depend on their operands alone, and cost no more than the elements read and written.
_FOLDABLE = {
    *_COPIES,
    *("BroadcastTo", "Cast", "ConcatV2", "ExpandDims", "Fill", "GatherV2", "Pack", "Range", "Reshape", "Slice"),
    *("Split", "SplitV", "Squeeze", "StridedSlice", "Tile", "Transpose", "Unpack", "OnesLike", "ZerosLike"),
    *("Add", "AddN", "AddV2", "Div", "FloorDiv", "FloorMod", "Maximum", "Minimum", "Mul", "Pow", "RealDiv", "Sub"),
    *("Abs", "Cos", "Exp", "Inv", "Log", "Neg", "Reciprocal", "Rsqrt", "Sin", "Sqrt", "Square", "Tanh", "Prod", "Sum"),
    *("Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "LogicalAnd", "LogicalNot", "Select", "SelectV2"),
}


@dataclass
class _Known:
    values: dict[str, np.ndarray | None] = field(default_factory=dict)  # by the tensor's name
    budget: int = FOLDING_BUDGET


_BY_GRAPH: weakref.WeakKeyDictionary[tf.Graph, _Known] = weakref.WeakKeyDictionary()


def constant(tensor: tf.Tensor) -> np.ndarray | None:
    """A stored or computed tensor that no input can change, unless it is large. Each node is looked at once."""
    known = _BY_GRAPH.setdefault(tensor.graph, _Known())
    pending = [tensor]
    while pending:  # not recursive, as a chain can be as long as the model
        if (wanted := pending.pop()).name in known.values:
            continue
        op = wanted.op
        is_foldable = op.type in _FOLDABLE and all(map(_is_small, (*op.inputs, *op.outputs)))
        if is_foldable and (missing := [each for each in op.inputs if each.name not in known.values]):
            pending += [wanted, *missing]
            continue
        results = _computed(op, known) if is_foldable else _stated(op)
        for place, output in enumerate(op.outputs):
            known.values.setdefault(output.name, results[place] if results else None)
    return known.values[tensor.name]


def remember(tensor: tf.Tensor, value: np.ndarray) -> None:
    """Note that `tensor` is always this, as a known size is that was read from a partly open shape."""
    _BY_GRAPH.setdefault(tensor.graph, _Known()).values[tensor.name] = value


def _is_small(tensor: tf.Tensor) -> bool:
    count = tensor.shape.num_elements()
    return count is not None and count <= LARGEST_FOLDED and (tensor.dtype.is_numeric or tensor.dtype.is_bool)


def _stated(op: tf.Operation) -> list[np.ndarray] | None:
    if op.type == "Const" and _is_small(op.outputs[0]):
        return [tf.make_ndarray(op.get_attr("value"))]
    if op.type in ("Shape", "Size", "Rank") and (value := tf.get_static_value(op.outputs[0])) is not None:
        return [np.asarray(value, op.outputs[0].dtype.as_numpy_dtype)]
    return None


def _computed(op: tf.Operation, known: _Known) -> list[np.ndarray] | None:
    """By TensorFlow's own kernel."""
    values = [known.values[tensor.name] for tensor in op.inputs]
    count = sum(tensor.shape.num_elements() for tensor in op.outputs)
    if any(value is None for value in values) or count > known.budget:
        return None
    if op.type in _COPIES:
        return [np.asarray(values[0])]
    known.budget -= count
    operands, definition = iter(map(tf.constant, values)), op.op_def
    arguments = {
        each.name: [next(operands) for _ in range(op.get_attr(each.number_attr))]
        if each.number_attr
        else next(operands)
        for each in definition.input_arg
    }
    implied = {name for each in definition.input_arg for name in (each.type_attr, each.number_attr)}
    attributes = {each.name: op.get_attr(each.name) for each in definition.attr if each.name not in implied}
    if "split_dim" in arguments:  # Python's name for it
        arguments["axis"] = arguments.pop("split_dim")
    if "squeeze_dims" in attributes:
        attributes["axis"] = attributes.pop("squeeze_dims")
    try:
        return [np.asarray(each) for each in tf.nest.flatten(getattr(tf.raw_ops, op.type)(**arguments, **attributes))]
    except tf.errors.OpError:  # such as a division by zero, which is valid in a branch that is never taken
        return None


def attribute(op: tf.Operation, name: str) -> Any:
    """With a string as text. A graph gives it as bytes."""
    value = op.get_attr(name)
    return value.decode() if isinstance(value, bytes) else value
