"""Checking a call, and making its node."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tbe_ops.core.binding import Layout, output_dtypes
from tbe_ops.core.declarations import SAME, UNKNOWN, attributes_from_options
from tbe_ops.core.errors import ArgumentError, in_call_of
from tbe_ops.operators.registry import framework_operators
from tbe_ops.tensorflow import library

TensorType = tuple[str, tuple[int, ...] | None]  # a dtype, and a shape unless the rank is unknown


def call(name: str, inputs: Sequence[Any], options: Sequence[Any]) -> Any:
    """Run or trace an operator. `inputs` and `options` are in their declared order, with None for an absent input."""
    declaration = framework_operators()[name].declaration
    try:
        tensors = [
            _tensor(each.name, value, each.optional) for each, value in zip(declaration.inputs, inputs, strict=True)
        ]
        named = {
            each.keyword: option.name if isinstance(option, tf.DType) else option
            for each, option in zip(declaration.attributes, options, strict=True)
        }
        return make(name, tensors, attributes_from_options(declaration, named))
    except ArgumentError as error:
        raise in_call_of(name, error, "tf.cast({tensor}, tf.{dtype})") from None


def make(name: str, inputs: Sequence[tf.Tensor | None], attributes: Mapping[str, Any]) -> Any:
    """`call`, with tensors and with checked attributes by their declared names. The others have their defaults."""
    declaration, tensors = framework_operators()[name].declaration, list(inputs)
    types = tuple(None if tensor is None else _type_of(tensor) for tensor in tensors)
    values = tuple((each.name, attributes.get(each.name, each.default)) for each in declaration.attributes)
    arguments = dict(_node_attributes(name, types, values))

    while tensors[-1] is None:
        tensors.pop()
    for place, each in reversed(list(enumerate(declaration.inputs[: len(tensors)]))):
        if tensors[place] is None and each.neutral is not None and tensors[place + 1] is not None:
            tensors[place] = tf.ones_like(tensors[place + 1]) * each.neutral  # ATC takes a node's inputs by position
    if declaration.may_have_gaps:
        arguments["absent"] = [place for place, tensor in enumerate(tensors) if tensor is None]
    given, required = (
        [tensor for tensor in tensors if tensor is not None],
        sum(not each.optional for each in declaration.inputs),
    )
    if required < len(declaration.inputs):
        arguments["optional"] = given[required:]
    results = getattr(library.load(), declaration.op_type)(
        **{each.name: tensor for each, tensor in zip(declaration.inputs[:required], given, strict=False)}, **arguments
    )
    return tuple(results) if len(declaration.outputs) > 1 else results


def _tensor(name: str, value: Any, is_optional: bool) -> tf.Tensor | None:
    if value is None:
        if is_optional:
            return None
        raise ArgumentError(f"{name} is None; it must be a tensor")
    tensor = tf.convert_to_tensor(value)
    if not _is_host(tensor.device):
        raise ArgumentError(f"{name} is on {tensor.device}; it must be on the CPU (make it under tf.device('CPU'))")
    return tensor


@functools.cache
def _is_host(device: str) -> bool:
    return tf.DeviceSpec.from_string(device).device_type in (None, "CPU")


def _type_of(tensor: tf.Tensor) -> TensorType:
    shape = tensor.shape
    return tensor.dtype.name, None if shape.rank is None else tuple(UNKNOWN if size is None else size for size in shape)


@functools.lru_cache(1024)
def _node_attributes(
    name: str, types: tuple[TensorType | None, ...], given: tuple[tuple[str, Any], ...]
) -> Mapping[str, Any]:
    """With the outputs' types. What cannot be checked yet is left to the shape function, and then to the kernel."""
    operator, attributes = framework_operators()[name], dict(given)
    declaration, shapes = operator.declaration, [each[1] for each in types if each]
    layouts = [each and Layout(each[0], each[1] or ()) for each in types]
    if None not in shapes:
        operator.infer(layouts, attributes)
    dtypes = [each and each[0] for each in types]
    found, usual = output_dtypes(declaration, dtypes, attributes), output_dtypes(declaration, dtypes, {})
    for output, dtype, usual_dtype in zip(declaration.outputs, found, usual, strict=True):
        attributes[f"T_{output.name}"] = tf.as_dtype(dtype)
        if output.dtype_attribute and dtype == usual_dtype:
            attributes[output.dtype_attribute] = SAME
    return attributes
