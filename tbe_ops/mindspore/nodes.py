"""From a call to the primitive that serves it, registered from op_info."""

import contextlib
import functools
import io
from collections.abc import Mapping, Sequence
from typing import Any

import mindspore as ms
from mindspore import ops

from tbe_ops.core.arrays import float_dtype
from tbe_ops.core.binding import Layout, attribute_value, check_dtypes, integer
from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.op_schema import AttributeSchema, OpSchema
from tbe_ops.mindspore import gradients, library
from tbe_ops.operators.registry import operators

LIBRARY = library.load()

# MindSpore's wheel is built for NumPy 1, and the pack needs NumPy 2. With that, the first tensor method in a process
# to parse its arguments fails, and later ones work. This call takes the failure, and starts no device.
with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(ImportError, SystemError, TypeError):
    ms.Tensor(1.0).mul(object())

_DTYPE_NAMES = {dtype: str(dtype).lower() for dtype in (*ms.dtype.number_type, ms.bfloat16, ms.bool_)}


def registration(schema: OpSchema, target: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """What MindSpore is told of an operator. On Ascend, its name is that of the vendor package's operator."""
    entry = ops.CustomRegOp(schema.op_type).target(target)
    for index, tensor in enumerate(schema.outputs):
        entry.output(index, tensor.name, "required")
    for attribute in schema.attributes:
        entry.attr(attribute.name, "optional", attribute.type, value=attributes[attribute.name])
    if target == "CPU":
        # With no inputs listed, MindSpore passes any number of them and casts none. The bridge checks them.
        entry.dtype_format(*[ops.DataType.None_None] * len(schema.outputs))
    else:
        for index, tensor in enumerate(schema.inputs):
            entry.input(index, tensor.name, "optional" if tensor.optional else "required")
        columns = [zip(tensor.dtypes, tensor.formats, strict=True) for tensor in schema.inputs + schema.outputs]
        for row in zip(*columns, strict=True):
            entry.dtype_format(*((dtype, "DefaultFormat" if format == "ND" else format) for dtype, format in row))
    return entry.get_op_info()


@functools.cache
def primitive(name: str, target: str, input_count: int, values: tuple[Any, ...]) -> ops.Custom:
    """`values` are those of all the attributes, in op_info's order."""
    schema = operators()[name].schema
    attributes = {attribute.name: value for attribute, value in zip(schema.attributes, values, strict=True)}
    # With no out_shape and out_dtype, MindSpore asks the library, as a dynamic axis and a reloaded graph need.
    node = ops.Custom(
        f"{LIBRARY}:{schema.op_type}",
        func_type="aot",
        bprop=gradients.bprop(name, attributes, input_count),
        reg_info=registration(schema, target, attributes),
    )
    return node.add_prim_attr("input_count", input_count)


class _Selector(ops.PrimitiveWithInfer):
    """`select(name, options, *tensors)` checks a call and gives its primitive. A graph does that as it compiles."""

    def __init__(self) -> None:
        super().__init__("SelectTbeOperator")
        self.set_const_prim(True)

    def __call__(self, name: str, options: tuple[Any, ...], *tensors: Any) -> ops.Custom:
        layouts = []
        for schema, tensor in zip(operators()[name].schema.inputs, tensors, strict=False):
            if not isinstance(tensor, ms.Tensor):
                raise ArgumentError(
                    f"{name}: {schema.name} is a {type(tensor).__name__}; it must be a MindSpore tensor"
                )
            if not tensor.device.startswith("CPU"):
                raise ArgumentError(
                    f"{name}: {schema.name} is on {tensor.device}; PyNative mode serves only the CPU, and Ascend needs "
                    "a graph on the GE backend"
                )
            layouts.append(Layout(_DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype)), tensor.shape))
        return _select(name, options, layouts)

    def __infer__(self, name: dict[str, Any], options: dict[str, Any], *tensors: dict[str, Any]) -> dict[str, Any]:
        layouts = []
        for schema, tensor in zip(operators()[name["value"]].schema.inputs, tensors, strict=False):
            if not isinstance(tensor["dtype"], ms.dtype.TensorType):
                raise ArgumentError(f"{name['value']}: {schema.name} is a {tensor['dtype']}; it must be a tensor")
            dtype = tensor["dtype"].element_type()
            layouts.append(Layout(_DTYPE_NAMES.get(dtype, str(dtype)), tuple(tensor["shape"])))
        return {"dtype": None, "shape": None, "value": _select(name["value"], options["value"], layouts)}


select = _Selector()


def _select(name: str, options: Sequence[Any], layouts: Sequence[Layout]) -> ops.Custom:
    schema, target = operators()[name].schema, ms.get_context("device_target")
    try:
        if target not in ("CPU", "Ascend"):
            raise ArgumentError(f"the device target is {target}; it must be CPU or Ascend")
        values = tuple(_value(schema, *pair) for pair in zip(schema.attributes, options, strict=True))
        _check(name, tuple(layouts), values)
    except ArgumentError as error:
        raise ArgumentError(f"{name}: {error}") from None
    return primitive(name, target, len(layouts), values)


@functools.lru_cache(maxsize=1024)
def _check(name: str, layouts: tuple[Layout, ...], values: tuple[Any, ...]) -> None:
    """Sizes that are still unknown are left to shape inference and to the bridge."""
    operator = operators()[name]
    schema = operator.schema
    if all(size >= 0 for layout in layouts for size in layout.shape):
        attributes = {attribute.name: value for attribute, value in zip(schema.attributes, values, strict=True)}
        operator.bind(layouts, operator.options(attributes))
    else:
        check_dtypes(schema, [*layouts, *[None] * (len(schema.inputs) - len(layouts))])


def _value(schema: OpSchema, attribute: AttributeSchema, option: Any) -> Any:
    """A keyword argument as the node's attribute."""
    name = attribute.name
    if name == "rotary_dim":
        return attribute.default if option is None else integer(name, option, least=2)
    if name == "out_dtype":
        return attribute.default if option is None else float_dtype(_DTYPE_NAMES.get(option, option), name).name
    return attribute_value(schema, attribute, option)
