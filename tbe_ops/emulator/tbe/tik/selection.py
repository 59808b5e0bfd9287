"""Comparisons, which give a bit for each lane, and `vsel`, which chooses by such bits.

The bits lie in a UB tensor, or in CMPMASK, a register that holds those of one repeat.
"""

from dataclasses import replace
from typing import Any

from tbe_ops.core.chips import C100
from tbe_ops.emulator.tbe.tik import footprints
from tbe_ops.emulator.tbe.tik.calls import U8, U16
from tbe_ops.emulator.tbe.tik.expression import Integer
from tbe_ops.emulator.tbe.tik.program import CMPMASK, CallOperand, Code
from tbe_ops.emulator.tbe.tik.recorder import only_defaults, require
from tbe_ops.emulator.tbe.tik.tensor import Tensor
from tbe_ops.emulator.tbe.tik.vector import Method, Strided, VectorCalls, mask_fields

_BIT_DTYPES = ("uint8", "uint16", "uint32", "uint64")
_FROM_REGISTER, _WITH_SCALAR = 0, 1  # modes of vsel; 2 takes both the bits and src1 from tensors


def _register(*, writes: bool) -> CallOperand:
    return CallOperand(CMPMASK, "uint8", "0", 1, not writes, writes)


def _comparisons(relation: str) -> tuple[Method, Method, Method, Method]:
    def to_register(
        self: "SelectionCalls", mask: Any, src0: Tensor, src1: Tensor, src0_stride: Integer, src1_stride: Integer
    ) -> Any:
        sources: dict[str, Strided] = {"src0": (src0, src0_stride, 0), "src1": (src1, src1_stride, 0)}
        self._check_operands(f"vcmp_{relation}", src0, src1)
        self._compare(relation, mask, _register(writes=True), sources, 1)
        return CMPMASK

    def strided(
        self: "SelectionCalls",
        dst: Tensor,
        src0: Tensor,
        src1: Tensor,
        repeat_times: Integer,
        src0_blk_stride: Integer,
        src1_blk_stride: Integer,
        src0_rep_stride: Integer,
        src1_rep_stride: Integer,
    ) -> None:
        name = f"vcmpv_{relation}"
        self._check_operands(name, src0, src1)
        sources = {"src0": (src0, src0_blk_stride, src0_rep_stride), "src1": (src1, src1_blk_stride, src1_rep_stride)}
        self._compare(relation, None, self._bits(name, dst, writes=True), sources, repeat_times)

    def dense(
        self: "SelectionCalls",
        dst: Tensor,
        src0: Tensor,
        src1: Tensor,
        repeat_times: Integer,
        src0_rep_stride: Integer,
        src1_rep_stride: Integer,
    ) -> None:
        strided(self, dst, src0, src1, repeat_times, 1, 1, src0_rep_stride, src1_rep_stride)

    def with_scalar(
        self: "SelectionCalls",
        dst: Tensor,
        src: Tensor,
        scalar: Any,
        repeat_times: Integer,
        src_blk_stride: Integer,
        src_rep_stride: Integer,
    ) -> None:
        name = f"vcmpvs_{relation}"
        self._check_operands(name, src)
        bits, value = self._bits(name, dst, writes=True), self._scalar_operand(name, scalar, src.dtype)
        self._compare(relation, None, bits, {"src": (src, src_blk_stride, src_rep_stride)}, repeat_times, value)

    return to_register, strided, dense, with_scalar


class SelectionCalls(VectorCalls):
    vcmp_lt, vcmpv_lt, vec_cmpv_lt, vcmpvs_lt = _comparisons("lt")
    vcmp_le, vcmpv_le, vec_cmpv_le, vcmpvs_le = _comparisons("le")
    vcmp_gt, vcmpv_gt, vec_cmpv_gt, vcmpvs_gt = _comparisons("gt")
    vcmp_ge, vcmpv_ge, vec_cmpv_ge, vcmpvs_ge = _comparisons("ge")
    vcmp_eq, vcmpv_eq, vec_cmpv_eq, vcmpvs_eq = _comparisons("eq")
    vcmp_ne, vcmpv_ne, vec_cmpv_ne, vcmpvs_ne = _comparisons("ne")

    def _bits(self, name: str, tensor: Tensor, *, writes: bool) -> CallOperand:
        self._check_in_ub(name, tensor)
        require(tensor.dtype in _BIT_DTYPES, f"{name} keeps its bits in unsigned integers, not in {tensor.dtype}")
        return replace(tensor._operand(reads=not writes, writes=writes), dtype="uint8")

    def _compare(
        self,
        relation: str,
        mask: Any,
        bits: CallOperand,
        sources: dict[str, Strided],
        repeat_times: Integer,
        value: Code = "None",
    ) -> None:
        """Only a comparison into the register has a mask."""
        lanes, operands, arguments = self._strided(sources, repeat_times, U8 if len(sources) == 2 else U16)
        arguments = {**mask_fields(lanes if bits.buffer is not CMPMASK else mask, lanes), **arguments}
        options: dict[str, Any] = {"roles": ("bits", *sources), "relation": relation}
        self._record("vcmp", "V", (bits, *operands), arguments, footprints.vector, value, **options)

    def mov_tensor_to_cmpmask(self, src: Tensor) -> Any:
        self._move_bits(_register(writes=True), self._bits("mov_tensor_to_cmpmask", src, writes=False))
        return CMPMASK

    def mov_cmpmask_to_tensor(self, dst: Tensor, src_cmpmask: Any) -> None:
        require(src_cmpmask is CMPMASK, "mov_cmpmask_to_tensor takes what a vcmp call returned")
        self._move_bits(self._bits("mov_cmpmask_to_tensor", dst, writes=True), _register(writes=False))

    def _move_bits(self, target: CallOperand, source: CallOperand) -> None:
        self._record("move_cmpmask", "V", (target, source), {"repeat_times": (1, 1, 1)}, footprints.cmpmask)

    def vsel(
        self,
        mask: Any,
        mode: int,
        dst: Tensor,
        sel: Any,
        src0: Tensor,
        src1: Any,
        repeat_times: Integer,
        dst_blk_stride: Integer,
        src0_blk_stride: Integer,
        src1_blk_stride: Integer,
        dst_rep_stride: Integer = 0,
        src0_rep_stride: Integer = 0,
        src1_rep_stride: Integer = 0,
        name: str = "vsel",
        mask_o: Any = None,
    ) -> None:
        """A set bit chooses src0. In mode 0 every repeat uses the same bits; in the others each takes the next."""
        only_defaults("vsel", mask_o=mask_o is not None)
        chip = self._recorder.chip
        require(isinstance(mode, int) and mode in range(3), "vsel's mode must be the constant 0, 1 or 2")
        require(mode == _FROM_REGISTER or chip.core != C100, f"{chip.name} has vsel only in mode 0", "unsupported")
        strided = {"dst": (dst, dst_blk_stride, dst_rep_stride), "src0": (src0, src0_blk_stride, src0_rep_stride)}
        if mode != _WITH_SCALAR:
            strided["src1"] = src1, src1_blk_stride, src1_rep_stride
        self._check_operands("vsel", *(tensor for tensor, *_ in strided.values()))
        value = self._scalar_operand("vsel", src1, dst.dtype) if mode == _WITH_SCALAR else "None"
        if mode == _FROM_REGISTER:
            require(sel is CMPMASK, "in mode 0, vsel takes what a vcmp call or mov_tensor_to_cmpmask returned")
            others = {"bits": _register(writes=False)}
        else:  # the hardware passes the scalar, or the address of the bits, through the register
            others = {"bits": self._bits("vsel", sel, writes=False), "register": _register(writes=True)}
        lanes, operands, arguments = self._strided(strided, repeat_times, U8)
        of_src1 = {"src1_blk_stride": (src1_blk_stride, 0, U8), "src1_rep_stride": (src1_rep_stride, 0, U8)}
        arguments = {**mask_fields(mask, lanes), **arguments, **of_src1}  # checked even for a scalar
        operands += tuple(others.values())
        self._record("vsel", "V", operands, arguments, footprints.vector, value, roles=(*strided, *others))

    def vec_sel(
        self,
        mask: Any,
        mode: int,
        dst: Tensor,
        sel: Tensor,
        src0: Tensor,
        src1: Any,
        repeat_times: Integer,
        dst_rep_stride: Integer = 0,
        src0_rep_stride: Integer = 0,
        src1_rep_stride: Integer = 0,
    ) -> None:
        bits = self.mov_tensor_to_cmpmask(sel) if isinstance(mode, int) and mode == _FROM_REGISTER else sel
        strides = 1, 1, 1, dst_rep_stride, src0_rep_stride, src1_rep_stride
        self.vsel(mask, mode, dst, bits, src0, src1, repeat_times, *strides)
