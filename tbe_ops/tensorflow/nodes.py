"""Checking a call, and making its node."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tbe_ops.core.arrays import float_dtype
from tbe_ops.core.binding import Layout, attribute_value, check_dtypes, integer
from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.op_schema import AttributeSchema, OpSchema
from tbe_ops.operators.registry import operators
from tbe_ops.tensorflow import library

Operand = tuple[tf.DType, tuple[int, ...] | None]  # no shape unless every size is known


@tf.autograph.experimental.do_not_convert  # it would warn that the generated wrappers have no source
def call(name: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Run or trace an operator. `inputs` and `options` have op_info's order and names, and None where absent."""
    schema = operators()[name].schema
    try:
        tensors = [
            _tensor(tensor.name, value, tensor.optional) for tensor, value in zip(schema.inputs, inputs, strict=True)
        ]
        if "out_dtype" in options:
            options = {**options, "out_dtype": _out_dtype(options["out_dtype"], tensors[0])}
        attributes = {each.name: _attribute(schema, each, options[each.name]) for each in schema.attributes}
        operands = tuple(None if tensor is None else _operand(tensor) for tensor in tensors)
        arguments = dict(_node_attributes(name, operands, tuple(attributes.items())))
    except ArgumentError as error:
        raise ArgumentError(f"{name}: {str(error).partition(' (convert it')[0]}") from None  # that advice is NumPy's

    required = [tensor.name for tensor in schema.inputs if not tensor.optional]
    optional = tensors[len(required) :]
    while optional and optional[-1] is None:
        optional.pop()
    # A list has no holes. The only one possible is that of gamma before beta.
    arguments["optional"] = [tf.ones_like(optional[-1]) if tensor is None else tensor for tensor in optional]
    return getattr(library.load(), schema.op_type)(**dict(zip(required, tensors, strict=False)), **arguments)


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


def _operand(tensor: tf.Tensor) -> Operand:
    shape = tensor.shape
    return tensor.dtype, tuple(shape) if shape.is_fully_defined() else None


def _out_dtype(dtype: Any, x: tf.Tensor) -> str:
    if dtype is None:
        return "same"
    name = float_dtype(dtype.name if isinstance(dtype, tf.DType) else dtype, "out_dtype").name
    return "same" if name == x.dtype.name else name


def _attribute(schema: OpSchema, attribute: AttributeSchema, value: Any) -> Any:
    if attribute.type == "int":  # 0, the default, is spelled None
        return attribute.default if value is None else integer(attribute.name, value, least=1)
    return attribute_value(schema, attribute, value)


@functools.lru_cache(1024)
def _node_attributes(
    name: str, operands: tuple[Operand | None, ...], given: tuple[tuple[str, Any], ...]
) -> Mapping[str, Any]:
    """With the outputs' types. Unknown sizes are left to the shape function, and then to the kernel."""
    operator, attributes = operators()[name], dict(given)
    layouts = [operand and Layout(operand[0].name, operand[1] or ()) for operand in operands]
    x_dtype, dtype = layouts[0] and layouts[0].dtype, attributes.get("out_dtype", "same")
    if all(operand[1] is not None for operand in operands if operand):
        operator.bind(layouts, operator.options(attributes))
    else:
        check_dtypes(operator.schema, layouts, None if dtype == "same" else dtype)
    output_type = tf.as_dtype(x_dtype if dtype == "same" else dtype)
    return attributes | {f"T_{output.name}": output_type for output in operator.schema.outputs}
