"""`te.lang.cce`: the DSL under its older names.

Under the classic scheduler a call silently converts operands that the chip's instruction does not take, to float32
if it can and else to float16. The result keeps that dtype, until `auto_schedule` converts the outputs back.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tbe_ops.emulator.tbe import dsl
from tbe_ops.emulator.tbe.common.op_context import is_unified
from tbe_ops.emulator.tbe.common.shape_util import wrap_axes_to_positive
from tbe_ops.emulator.tbe.dsl import auto_schedule, cast_to, vaddrelu, vcmp, vcmpsel, vlrelu, vmod, vsel, vsubrelu
from tbe_ops.emulator.tbe.dsl.cast import convert_silently
from tbe_ops.emulator.tbe.dsl.shapes import Axis
from tbe_ops.emulator.tbe.graph import Tensor
from tbe_ops.emulator.tbe.refusal import refusal
from tbe_ops.emulator.tbe.state import current

__all__ = [
    "auto_schedule",
    "broadcast",
    "build",
    "cast_to",
    "cce_build_code",
    "ceil",
    "floor",
    "reduce_max",
    "reduce_min",
    "reduce_prod",
    "round",
    "round_to",
    "sum",
    "trunc",
    "tuple_sum",
    "vabs",
    "vadd",
    "vaddrelu",
    "vadds",
    "vand",
    "vaxpy",
    "vcmp",
    "vcmpsel",
    "vdiv",
    "vexp",
    "vlog",
    "vlrelu",
    "vmadd",
    "vmaddrelu",
    "vmax",
    "vmaxs",
    "vmin",
    "vmins",
    "vmla",
    "vmod",
    "vmul",
    "vmuls",
    "vnot",
    "vor",
    "vrec",
    "vrelu",
    "vrsqrt",
    "vsel",
    "vsqrt",
    "vsub",
    "vsubrelu",
]

# The instruction whose dtypes count for a call that has none of its own name.
_FALLBACKS = {"vdiv": "vrec", "vsqrt": "vrsqrt", "vlog": "vln", "vmaxs": "vmax", "vmins": "vmin"}


def _converted(tensor: Tensor, dtypes: Collection[str]) -> Tensor:
    return tensor if is_unified() or not isinstance(tensor, Tensor) else convert_silently([tensor], dtypes)[0]


def _converting(call: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(call)
    def converting(*args: Any, **kwargs: Any) -> Tensor:
        arguments = inspect.signature(call).bind(*args, **kwargs).arguments
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        if not is_unified():
            if len(tensors) == 3 and len({tensor.dtype for tensor in tensors.values()}) > 1:
                raise refusal(f"{call.__name__} needs operands of one dtype")
            intrinsics = current().chip.intrinsics
            dtypes = intrinsics.get(call.__name__) or intrinsics.get(_FALLBACKS.get(call.__name__, ""), frozenset())
            arguments.update(zip(tensors, convert_silently(list(tensors.values()), dtypes), strict=True))
        return call(**arguments)

    return converting


vadd, vsub, vmul, vdiv, vmax, vmin = map(_converting, (dsl.vadd, dsl.vsub, dsl.vmul, dsl.vdiv, dsl.vmax, dsl.vmin))
vadds, vmuls, vmaxs, vmins = map(_converting, (dsl.vadds, dsl.vmuls, dsl.vmaxs, dsl.vmins))
vabs, vexp, vrelu, vnot = map(_converting, (dsl.vabs, dsl.vexp, dsl.vrelu, dsl.vnot))
vand, vor = map(_converting, (dsl.vand, dsl.vor))
vmla, vmadd, vmaddrelu = map(_converting, (dsl.vmla, dsl.vmadd, dsl.vmaddrelu))
vaxpy = _converting(dsl.vaxpy)
cce_build_code = build = dsl.build
round_to = dsl.clip


@_converting
def vlog(raw_tensor: Tensor, priority_flag: int = 0) -> Tensor:
    return dsl.vlog(raw_tensor)


@_converting
def vrec(raw_tensor: Tensor, priority_flag: int = 1) -> Tensor:
    return dsl.vrec(raw_tensor)


@_converting
def vsqrt(raw_tensor: Tensor, priority_flag: int = 0) -> Tensor:
    return dsl.vsqrt(raw_tensor)


@_converting
def vrsqrt(raw_tensor: Tensor, priority_flag: int = 0) -> Tensor:
    return dsl.vrsqrt(raw_tensor)


def ceil(raw_tensor: Tensor) -> Tensor:
    return dsl.ceil(_converted(raw_tensor, current().chip.dsl_dtypes["ceil"]))


def floor(raw_tensor: Tensor) -> Tensor:
    return dsl.floor(_converted(raw_tensor, current().chip.dsl_dtypes["floor"]))


def round(raw_tensor: Tensor) -> Tensor:
    return dsl.round(_converted(raw_tensor, current().chip.dsl_dtypes["round"]))


def trunc(raw_tensor: Tensor) -> Tensor:
    return dsl.trunc(_converted(raw_tensor, current().chip.dsl_dtypes["trunc"]))


def broadcast(var: Any, shape: Sequence[Any], output_dtype: str | None = None) -> Tensor:
    return dsl.broadcast(var, shape, output_dtype)


def sum(raw_tensor: Tensor, axis: Axis, keepdims: bool = False) -> Tensor:
    return dsl.reduce_sum(_converted(raw_tensor, current().chip.dsl_dtypes["reduce_sum"]), axis, keepdims)


def reduce_prod(raw_tensor: Tensor, axis: Axis, keepdims: bool = False) -> Tensor:
    return dsl.reduce_prod(_converted(raw_tensor, current().chip.dsl_dtypes["reduce_prod"]), axis, keepdims)


def _for_extreme(call: str, tensor: Tensor, axis: Axis, precise: bool) -> Tensor:
    """Along the last axis, a chip whose `vcmax` lacks float32 works in float16 unless asked to be precise."""
    chip = current().chip
    along_last = tensor.ndim - 1 in wrap_axes_to_positive(axis, tensor.ndim)
    narrows = along_last and not precise and "float32" not in chip.intrinsics["vcmax"]
    return _converted(tensor, chip.dsl_dtypes[call] - ({"float32"} if narrows else set()))


def reduce_max(raw_tensor: Tensor, axis: Axis, keepdims: bool = False, priority_flag: bool = False) -> Tensor:
    return dsl.reduce_max(_for_extreme("reduce_max", raw_tensor, axis, priority_flag), axis, keepdims)


def reduce_min(raw_tensor: Tensor, axis: Axis, keepdims: bool = False, priority_flag: bool = False) -> Tensor:
    return dsl.reduce_min(_for_extreme("reduce_min", raw_tensor, axis, priority_flag), axis, keepdims)


def tuple_sum(input_tensor_list: Sequence[Tensor], axis: Axis, keepdims: bool = False) -> list[Tensor]:
    return dsl.tuple_sum(input_tensor_list, axis, keepdims)
