"""From a call to the primitive that serves it, registered as it is declared."""

import contextlib
import functools
import io
from collections.abc import Mapping, Sequence
from typing import Any

import mindspore as ms
from mindspore import ops
from mindspore._c_expression import JitExecutor_

from tbe_ops.core.binding import Layout, output_dtypes
from tbe_ops.core.declarations import Declaration, attributes_from_options
from tbe_ops.core.errors import ArgumentError, in_call_of
from tbe_ops.mindspore import arrays, gradients, library
from tbe_ops.operators.registry import framework_operators

LIBRARY = library.load()

# MindSpore's wheel is built for NumPy 1, and the pack needs NumPy 2. With that, the first tensor method in a process
# to parse its arguments fails, and later ones work. This call takes the failure, and starts no device.
with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(ImportError, SystemError, TypeError):
    ms.Tensor(1.0).mul(object())

UNKNOWN_RANK = (-2,)
_DTYPE_NAMES = {dtype: str(dtype).lower() for dtype in (*ms.dtype.number_type, ms.bfloat16, ms.bool_)}


def dtype_name(dtype: ms.Type) -> str:
    return _DTYPE_NAMES.get(dtype) or str(dtype)


def registration(declaration: Declaration, target: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """What MindSpore is told of an operator. On Ascend, its name is that of the vendor package's operator."""
    entry = ops.CustomRegOp(declaration.op_type).target(target)
    for index, output in enumerate(declaration.outputs):
        entry.output(index, output.name, "required")
    for attribute in declaration.attributes:
        entry.attr(attribute.name, "optional", attribute.type, value=attributes[attribute.name])
    if target == "CPU":
        # With no inputs listed, MindSpore passes any number of them and casts none. The bridge checks them.
        entry.dtype_format(*[ops.DataType.None_None] * len(declaration.outputs))
    else:
        for index, tensor in enumerate(declaration.inputs):
            entry.input(index, tensor.name, "optional" if tensor.optional else "required")
        for row in declaration.combinations():
            entry.dtype_format(*((dtype, "DefaultFormat" if form == "ND" else form) for dtype, form in row.values()))
    return entry.get_op_info()


@functools.cache
def primitive(name: str, target: str, are_given: tuple[bool, ...], values: tuple[Any, ...]) -> ops.Custom:
    """`are_given` tells of each input, and `values` are those of all the attributes, in their declared order."""
    operator = framework_operators()[name]
    declaration = operator.declaration
    attributes = {attribute.name: value for attribute, value in zip(declaration.attributes, values, strict=True)}
    absent = [place for place, is_given in enumerate(are_given) if not is_given and any(are_given[place:])]
    if absent and target != "CPU":
        raise ArgumentError(
            f"{declaration.inputs[absent[0]].name} is None; {target} needs it if a later input is given"
        )
    # With no out_shape and out_dtype, MindSpore asks the library, as a dynamic axis and a reloaded graph need.
    node = ops.Custom(
        f"{LIBRARY}:{declaration.op_type}",
        func_type="aot",
        bprop=gradients.bprop(operator, attributes, are_given, target),
        reg_info=registration(declaration, target, attributes),
    )
    if target == "Ascend":
        node.add_prim_attr("custom_aclop", True)  # or the default backend looks for an aclnn function
        node.add_prim_attr("acl_op_jit_compile", True)  # or CANN makes every size unknown, which the kernels refuse
    if declaration.may_have_gaps:
        node.add_prim_attr("absent", sum(1 << place for place in absent))
    return node.add_prim_attr("input_count", sum(are_given))


class _Selector(ops.PrimitiveWithInfer):
    """`select(name, options, *tensors)` checks a call and gives its primitive. A graph does that as it compiles."""

    def __init__(self) -> None:
        super().__init__("SelectTbeOperator")
        self.set_const_prim(True)

    def __call__(self, name: str, options: tuple[Any, ...], *tensors: Any) -> ops.Custom:
        layouts: list[Layout | None] = []
        for each, tensor in zip(framework_operators()[name].declaration.inputs, tensors, strict=True):
            if tensor is None and each.optional:
                layouts.append(None)
            elif not isinstance(tensor, ms.Tensor):
                raise ArgumentError(f"{name}: {each.name} is a {type(tensor).__name__}; it must be a MindSpore tensor")
            elif not tensor.device.startswith("CPU"):
                raise ArgumentError(
                    f"{name}: {each.name} is on {tensor.device}; PyNative mode serves only the CPU, and Ascend needs "
                    "GRAPH_MODE or mindspore.jit"
                )
            else:
                layouts.append(Layout(dtype_name(tensor.dtype), tensor.shape))
        return _select(name, options, layouts)

    def __infer__(self, name: dict[str, Any], options: dict[str, Any], *tensors: dict[str, Any]) -> dict[str, Any]:
        layouts: list[Layout | None] = []
        for each, tensor in zip(framework_operators()[name["value"]].declaration.inputs, tensors, strict=True):
            if isinstance(tensor["dtype"], ms.dtype.TensorType):
                dtype = tensor["dtype"].element_type()
                layouts.append(Layout(dtype_name(dtype), tuple(tensor["shape"])))
            elif each.optional and (tensor["dtype"] is None or isinstance(tensor["dtype"], ms.dtype.NoneType)):
                layouts.append(None)
            else:
                raise ArgumentError(f"{name['value']}: {each.name} is a {tensor['dtype']}; it must be a tensor")
        return {"dtype": None, "shape": None, "value": _select(name["value"], options["value"], layouts)}


select = _Selector()


def call(name: str, options: tuple[Any, ...], inputs: tuple[Any, ...]) -> Any:
    """`inputs` are all that the operator declares, with None for an absent one."""
    given: tuple[Any, ...] = ()
    for tensor in inputs:
        if tensor is not None:
            given += (tensor,)
    return select(name, options, *inputs)(*given)


arrays.CALLS.update(dict.fromkeys(framework_operators(), call))


def refusal(name: str, layouts: Sequence[Layout | None], **options: Any) -> str | None:
    """Why the operator would refuse this call, if it would."""
    try:
        _checked(name, options, layouts)
    except ArgumentError as error:
        return str(error)
    return None


def _checked(name: str, options: Mapping[str, Any], layouts: Sequence[Layout | None]) -> dict[str, Any]:
    """The attributes of a call that is sound."""
    if (target := ms.get_context("device_target")) not in ("CPU", "Ascend"):
        raise ArgumentError(f"the device target is {target}; it must be CPU or Ascend")
    attributes = attributes_from_options(framework_operators()[name].declaration, options)
    _check(name, tuple(layouts), tuple(attributes.items()))
    if target == "Ascend" and not _compiles_for_ge():
        for each in framework_operators()[name].declaration.attributes:
            if attributes[each.name] != each.default:
                raise ArgumentError(
                    f"{each.keyword} is {attributes[each.name]!r}, but on Ascend MindSpore's default backend passes no "
                    f"attributes and would use {each.default!r}; compile with backend='GE'"
                )
    return attributes


def _compiles_for_ge() -> bool:
    configs = JitExecutor_.get_instance().get_jit_config(), ms.context.get_jit_config()  # this graph's comes first
    backend, level = (next((each[key] for each in configs if each.get(key)), "") for key in ("backend", "jit_level"))
    return backend == "GE" or (not backend and level == "O2")


def _select(name: str, options: Sequence[Any], layouts: Sequence[Layout | None]) -> ops.Custom:
    declaration, target = framework_operators()[name].declaration, ms.get_context("device_target")
    try:
        named = {
            each.keyword: _DTYPE_NAMES.get(option, option) if isinstance(option, ms.Type) else option
            for each, option in zip(declaration.attributes, options, strict=True)
        }
        attributes = _checked(name, named, layouts)
        return primitive(name, target, tuple(map(bool, layouts)), tuple(attributes.values()))
    except ArgumentError as error:
        raise in_call_of(name, error, "{tensor}.astype(mindspore.{dtype})") from None


@functools.lru_cache(maxsize=1024)
def _check(name: str, layouts: tuple[Layout | None, ...], attributes: tuple[tuple[str, Any], ...]) -> None:
    """What cannot be checked yet is left to shape inference and to the bridge."""
    operator = framework_operators()[name]
    if any(layout and layout.shape == UNKNOWN_RANK for layout in layouts):
        output_dtypes(operator.declaration, [layout.dtype if layout else None for layout in layouts], dict(attributes))
    else:
        operator.infer(layouts, dict(attributes))
