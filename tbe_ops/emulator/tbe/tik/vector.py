"""The Vector unit. Strides count blocks, from start to start."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tbe_ops.emulator.tbe.tik import footprints
from tbe_ops.emulator.tbe.tik.arithmetic import DTYPES, FLOATS
from tbe_ops.emulator.tbe.tik.calls import U8, U16, Arguments, Instructions
from tbe_ops.emulator.tbe.tik.expression import Integer
from tbe_ops.emulator.tbe.tik.footprints import REPEAT, SIDE
from tbe_ops.emulator.tbe.tik.moves import copy_operands
from tbe_ops.emulator.tbe.tik.program import CallOperand, Code
from tbe_ops.emulator.tbe.tik.recorder import not_emulated, only_defaults, require
from tbe_ops.emulator.tbe.tik.tensor import Tensor
from tbe_ops.emulator.tbe.tik_support import ROUNDING_LETTERS, short_dtype

Method = Callable[..., None]
Strided = tuple[Tensor, Integer, Integer]  # an operand, its block stride and its repeat stride
_WORD = 2**64 - 1
_ADD_TO_DESTINATION = ("vaxpy", "vmla")


def lane_count(tensor: Tensor) -> int:
    return REPEAT // DTYPES[tensor.dtype].itemsize


def mask_fields(mask: Any, lanes: int) -> Arguments:
    if not isinstance(mask, list | tuple):
        return {"mask": (mask, 1, lanes)}
    require(len(mask) == 2, "a bit mask is two words, the high one first")
    require(isinstance(mask[0], int) == isinstance(mask[1], int), "a bit mask is two ints or two Scalars")
    return {"mask_high": (mask[0], 0, _WORD if lanes > 64 else 0), "mask_low": (mask[1], 0, _WORD)}


def repeat_field(repeat_times: Integer) -> Arguments:
    return {"repeat_times": (repeat_times, int(isinstance(repeat_times, int)), U8)}  # 0 only at run time


def _binary(name: str) -> tuple[Method, Method]:
    def strided(
        self: "VectorCalls",
        mask: Any,
        dst: Tensor,
        src0: Tensor,
        src1: Tensor,
        repeat_times: Integer,
        dst_blk_stride: Integer,
        src0_blk_stride: Integer,
        src1_blk_stride: Integer,
        dst_rep_stride: Integer,
        src0_rep_stride: Integer,
        src1_rep_stride: Integer,
        stride_unit: int = 0,
    ) -> None:
        only_defaults(name, stride_unit=stride_unit)
        operands = {
            "dst": (dst, dst_blk_stride, dst_rep_stride),
            "src0": (src0, src0_blk_stride, src0_rep_stride),
            "src1": (src1, src1_blk_stride, src1_rep_stride),
        }
        self._check_operands(name, dst, src0, src1)
        self._lanewise(name, mask, repeat_times, operands, widest_block_stride=U8)

    def dense(
        self: "VectorCalls",
        mask: Any,
        dst: Tensor,
        src0: Tensor,
        src1: Tensor,
        repeat_times: Integer,
        dst_rep_stride: Integer,
        src0_rep_stride: Integer,
        src1_rep_stride: Integer,
    ) -> None:
        strided(self, mask, dst, src0, src1, repeat_times, 1, 1, 1, dst_rep_stride, src0_rep_stride, src1_rep_stride)

    return strided, dense


def _unary(name: str) -> tuple[Method, Method]:
    def strided(
        self: "VectorCalls",
        mask: Any,
        dst: Tensor,
        src: Tensor,
        repeat_times: Integer,
        dst_blk_stride: Integer,
        src_blk_stride: Integer,
        dst_rep_stride: Integer,
        src_rep_stride: Integer,
        stride_unit: int = 0,
    ) -> None:
        only_defaults(name, stride_unit=stride_unit)
        self._check_operands(name, dst, src)
        operands = {"dst": (dst, dst_blk_stride, dst_rep_stride), "src": (src, src_blk_stride, src_rep_stride)}
        self._lanewise(name, mask, repeat_times, operands)

    def dense(
        self: "VectorCalls",
        mask: Any,
        dst: Tensor,
        src: Tensor,
        repeat_times: Integer,
        dst_rep_stride: Integer,
        src_rep_stride: Integer,
    ) -> None:
        strided(self, mask, dst, src, repeat_times, 1, 1, dst_rep_stride, src_rep_stride)

    return strided, dense


def _without_mask_mode(method: Method) -> Method:
    signature = inspect.signature(method)
    signature = signature.replace(
        parameters=[each for each in signature.parameters.values() if each.name != "mask_mode"]
    )

    def call(*args: Any, **kwargs: Any) -> None:
        method(*signature.bind(*args, **kwargs).args)

    call.__signature__ = signature  # type: ignore[attr-defined]
    return call


def _with_scalar(name: str) -> tuple[Method, Method]:
    def strided(
        self: "VectorCalls",
        mask: Any,
        dst: Tensor,
        src: Tensor,
        scalar: Any,
        repeat_times: Integer,
        dst_blk_stride: Integer,
        src_blk_stride: Integer,
        dst_rep_stride: Integer,
        src_rep_stride: Integer,
        stride_unit: int = 0,
        mask_mode: str = "normal",
    ) -> None:
        only_defaults(name, stride_unit=stride_unit, mask_mode=mask_mode != "normal")
        self._check_operands(name, dst, src)
        operands = {"dst": (dst, dst_blk_stride, dst_rep_stride), "src": (src, src_blk_stride, src_rep_stride)}
        self._lanewise(name, mask, repeat_times, operands, self._scalar_operand(name, scalar, dst.dtype))

    def dense(
        self: "VectorCalls",
        mask: Any,
        dst: Tensor,
        src: Tensor,
        scalar: Any,
        repeat_times: Integer,
        dst_rep_stride: Integer,
        src_rep_stride: Integer,
        mask_mode: str = "normal",
    ) -> None:
        strided(self, mask, dst, src, scalar, repeat_times, 1, 1, dst_rep_stride, src_rep_stride, 0, mask_mode)

    return strided, dense


class VectorCalls(Instructions):
    vadd, vec_add = _binary("vadd")
    vsub, vec_sub = _binary("vsub")
    vmul, vec_mul = _binary("vmul")
    vmax, vec_max = _binary("vmax")
    vmin, vec_min = _binary("vmin")
    vor, vec_or = _binary("vor")
    vand, vec_and = _binary("vand")
    vmla = _binary("vmla")[0]
    vdiv = _binary("vdiv")[0]
    vexp, vec_exp = _unary("vexp")
    vln, vec_ln = _unary("vln")
    vabs, vec_abs = _unary("vabs")
    vrelu, vec_relu = _unary("vrelu")
    vnot, vec_not = _unary("vnot")
    vrec, vec_rec = _unary("vrec")
    vrsqrt, vec_rsqrt = _unary("vrsqrt")
    vsqrt = _unary("vsqrt")[0]
    vadds, vec_adds = _with_scalar("vadds")
    vmuls, vec_muls = _with_scalar("vmuls")
    vaxpy, vec_axpy = map(_without_mask_mode, _with_scalar("vaxpy"))
    vmaxs = _with_scalar("vmaxs")[0]
    vmins = _with_scalar("vmins")[0]

    def _check_in_ub(self, name: str, *tensors: Tensor) -> None:
        require(set(self._scopes(name, *tensors)) == {"UB"}, f"the operands of {name} must be in UB")

    def _check_operands(self, name: str, *tensors: Tensor) -> None:
        self._check_in_ub(name, *tensors)
        if name in _ADD_TO_DESTINATION and [tensor.dtype for tensor in tensors[:2]] == ["float32", "float16"]:
            raise not_emulated(f"{name} from float16 into float32")
        self._recorder.check_support(name, self._same_dtype(name, *tensors))
        if DTYPES[tensors[0].dtype].itemsize not in (2, 4):
            raise not_emulated(f"{name} for {tensors[0].dtype}")

    def _lanewise(
        self,
        name: str,
        mask: Any,
        repeat_times: Integer,
        strided: dict[str, Strided],
        value: Code = "None",
        widest_block_stride: int = U16,
        **options: Any,
    ) -> None:
        lanes, operands, arguments = self._strided(strided, repeat_times, widest_block_stride)
        if name in _ADD_TO_DESTINATION:
            operands = (replace(operands[0], reads=True), *operands[1:])
        arguments = {**mask_fields(mask, lanes), **arguments}
        self._record(name, "V", operands, arguments, footprints.vector, value, roles=tuple(strided), **options)

    def _strided(
        self, strided: dict[str, Strided], repeat_times: Integer, widest_block_stride: int
    ) -> tuple[int, tuple[CallOperand, ...], Arguments]:
        """The lanes of a repeat, the operands, and every field but the mask."""
        arguments = dict(repeat_field(repeat_times))
        for role, (_, block_stride, repeat_stride) in strided.items():
            arguments[f"{role}_blk_stride"] = block_stride, 0, widest_block_stride
            arguments[f"{role}_rep_stride"] = repeat_stride, 0, U8
        operands = tuple(
            tensor._operand(reads=role != "dst", writes=role == "dst") for role, (tensor, *_) in strided.items()
        )
        return min(lane_count(tensor) for tensor, *_ in strided.values()), operands, arguments

    def vector_dup(
        self,
        mask: Any,
        dst: Tensor,
        scalar: Any,
        repeat_times: Integer,
        dst_blk_stride: Integer,
        dst_rep_stride: Integer,
        stride_unit: int = 0,
    ) -> None:
        name = "vector_dup"
        only_defaults(name, stride_unit=stride_unit)
        self._check_operands(name, dst)
        value = self._scalar_operand(name, scalar, dst.dtype)
        self._lanewise(name, mask, repeat_times, {"dst": (dst, dst_blk_stride, dst_rep_stride)}, value)

    def vec_dup(self, mask: Any, dst: Tensor, scalar: Any, repeat_times: Integer, dst_rep_stride: Integer) -> None:
        self.vector_dup(mask, dst, scalar, repeat_times, 1, dst_rep_stride)

    def vconv(
        self,
        mask: Any,
        round_mode: str,
        dst: Tensor,
        src: Tensor,
        repeat_times: Integer,
        dst_blk_stride: Integer,
        src_blk_stride: Integer,
        dst_rep_stride: Integer,
        src_rep_stride: Integer,
        deqscale: Any = None,
        ldst_high_half: bool = False,
        stride_unit: int = 0,
    ) -> None:
        only_defaults("vconv", deqscale=deqscale is not None, ldst_high_half=ldst_high_half, stride_unit=stride_unit)
        self._check_in_ub("vconv", dst, src)
        if round_mode not in ROUNDING_LETTERS:
            raise not_emulated(f"the rounding mode {round_mode!r}")
        rounding = ROUNDING_LETTERS[round_mode]
        self._recorder.check_support("vconv", f"{short_dtype(src.dtype)}2{short_dtype(dst.dtype)}{rounding}")
        to_integer = src.dtype in FLOATS and dst.dtype not in FLOATS
        if not (to_integer or (dst.dtype in FLOATS and dst.dtype != src.dtype and rounding in ("", "r"))):
            raise not_emulated(f"vconv from {src.dtype} to {dst.dtype} in the mode {round_mode!r}")
        only_defaults("vconv", scaled_conversion=(src.dtype, dst.dtype) == ("int32", "float16"))
        operands = {"dst": (dst, dst_blk_stride, dst_rep_stride), "src": (src, src_blk_stride, src_rep_stride)}
        self._lanewise("vconv", mask, repeat_times, operands, rounding=rounding)

    def vec_conv(
        self,
        mask: Any,
        round_mode: str,
        dst: Tensor,
        src: Tensor,
        repeat_times: Integer,
        dst_rep_stride: Integer,
        src_rep_stride: Integer,
        deqscale: Any = None,
        ldst_high_half: bool = False,
    ) -> None:
        strides = 1, 1, dst_rep_stride, src_rep_stride
        self.vconv(mask, round_mode, dst, src, repeat_times, *strides, deqscale, ldst_high_half)

    def vnchwconv(
        self,
        dst_high_half: bool,
        src_high_half: bool,
        dst_list: list[Tensor],
        src_list: list[Tensor],
        repeat_times: Integer,
        dst_rep_stride: Integer,
        src_rep_stride: Integer,
    ) -> None:
        name = "vnchwconv"
        require(isinstance(dst_high_half, bool) and isinstance(src_high_half, bool), f"{name}'s halves are bools")
        require(len(dst_list) == len(src_list) == SIDE, f"{name} takes two lists of {SIDE} addresses")
        self._check_in_ub(name, *dst_list, *src_list)
        dtype = self._same_dtype(name, *dst_list, *src_list)
        if dtype not in ("float16", "int16", "uint16", "float32", "int32", "uint32"):
            raise not_emulated(f"{name} for {dtype}")
        arguments = {
            **repeat_field(repeat_times),
            "dst_rep_stride": (dst_rep_stride, 0, U16),
            "src_rep_stride": (src_rep_stride, 0, U16),
        }
        operands = *(dst._operand(writes=True) for dst in dst_list), *(src._operand(reads=True) for src in src_list)
        self._record(name, "V", operands, arguments, footprints.vnchwconv)

    vec_trans_scatter = vnchwconv

    def vtranspose(self, dst: Tensor, src: Tensor) -> None:
        self._check_operands("vtranspose", dst, src)
        self._record("vtranspose", "V", copy_operands(dst, src), {}, footprints.vtranspose)
