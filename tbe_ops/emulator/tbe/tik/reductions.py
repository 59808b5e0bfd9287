"""The Vector unit's reductions, and `vbcb`, which spreads their results again."""

from typing import Any

from tbe_ops.emulator.tbe.tik import footprints
from tbe_ops.emulator.tbe.tik.arithmetic import DTYPES
from tbe_ops.emulator.tbe.tik.calls import U8, U12, U16
from tbe_ops.emulator.tbe.tik.expression import Expr, Integer
from tbe_ops.emulator.tbe.tik.footprints import REPEAT
from tbe_ops.emulator.tbe.tik.moves import copy_operands
from tbe_ops.emulator.tbe.tik.program import BLOCK
from tbe_ops.emulator.tbe.tik.recorder import only_defaults, require
from tbe_ops.emulator.tbe.tik.tensor import Tensor
from tbe_ops.emulator.tbe.tik.vector import Method, VectorCalls, lane_count, mask_fields, repeat_field
from tbe_ops.emulator.tbe.tik_support import short_dtype


def _fold(name: str) -> Method:
    """Each repeat gives a few results. `dst_rep_stride` counts such sets of results, not blocks."""

    def call(
        self: "ReductionCalls",
        mask: Any,
        dst: Tensor,
        src: Tensor,
        repeat_times: Integer,
        dst_rep_stride: Integer,
        src_blk_stride: Integer,
        src_rep_stride: Integer,
        stride_unit: int = 0,
    ) -> None:
        only_defaults(name, stride_unit=stride_unit)
        self._check_operands(name, dst, src)
        arguments = {
            **mask_fields(mask, lane_count(src)),
            **repeat_field(repeat_times),
            "dst_rep_stride": (dst_rep_stride, 0, U16),
            "src_blk_stride": (src_blk_stride, 0, U16),
            "src_rep_stride": (src_rep_stride, 0, U16),
        }
        size = DTYPES[src.dtype].itemsize
        group, width = footprints.fold_shape(name, size)
        alignment = min(REPEAT // group * width, BLOCK)
        operands = dst._operand(writes=True, alignment=alignment), src._operand(reads=True)
        self._record(name, "V", operands, arguments, footprints.vector, roles=("results", "src"))

    return call


def _extreme(name: str) -> Method:
    """Each repeat gives its extreme value, and then the bits of that lane's number."""
    fold = _fold(name)

    def call(
        self: "ReductionCalls",
        mask: Any,
        dst: Tensor,
        src: Tensor,
        repeat_times: Integer,
        dst_rep_stride: Integer,
        src_blk_stride: Integer,
        src_rep_stride: Integer,
        stride_unit: int = 0,
        index_low: bool = False,
    ) -> None:
        only_defaults(name, index_low=index_low)
        fold(self, mask, dst, src, repeat_times, dst_rep_stride, src_blk_stride, src_rep_stride, stride_unit)

    return call


def _extreme_of_all(name: str) -> Method:
    def call(
        self: "ReductionCalls",
        mask: Any,
        dst: Tensor,
        src: Tensor,
        work_tensor: Tensor,
        repeat_times: Integer,
        src_rep_stride: Integer,
        cal_index: bool = False,
    ) -> None:
        only_defaults(name, cal_index=cal_index)
        self._reduce_all(name, mask, dst, src, work_tensor, repeat_times, src_rep_stride)

    return call


class ReductionCalls(VectorCalls):
    vcadd, vcgadd, vcgmax, vcgmin, vcpadd = map(_fold, ("vcadd", "vcgadd", "vcgmax", "vcgmin", "vcpadd"))
    vcmax, vcmin = map(_extreme, ("vcmax", "vcmin"))
    vec_reduce_max, vec_reduce_min = map(_extreme_of_all, ("vec_reduce_max", "vec_reduce_min"))

    def vec_reduce_add(
        self, mask: Any, dst: Tensor, src: Tensor, work_tensor: Tensor, repeat_times: Integer, src_rep_stride: Integer
    ) -> None:
        self._reduce_all("vec_reduce_add", mask, dst, src, work_tensor, repeat_times, src_rep_stride)

    def _reduce_all(
        self, name: str, mask: Any, dst: Tensor, src: Tensor, work: Tensor, repeats: Integer, src_rep_stride: Integer
    ) -> None:
        """CANN expands these into several instructions. Here they stay one, with the same order of additions."""
        self._check_operands(name, dst, src, work)
        require(not isinstance(repeats, Expr) or repeats.dtype == "int32", f"{name}'s repeat_times must be an int32")
        arguments = {
            **mask_fields(mask, lane_count(src)),
            "repeat_times": (repeats, 1, U12),
            "src_blk_stride": (1, 1, 1),
            "src_rep_stride": (src_rep_stride, 0, U16),
        }
        adds, size = name == "vec_reduce_add", DTYPES[dst.dtype].itemsize
        operands = (
            dst._operand(writes=True, alignment=BLOCK if adds else 2 * size),
            src._operand(reads=True),
            work._operand(writes=True),
        )
        in_register = adds and self._recorder.chip.cube_vector_split  # these chips have an accumulator for it
        roles = "total", "src", "work"
        self._record(name, "V", operands, arguments, footprints.vector, roles=roles, in_register=in_register)

    def vbcb(
        self, dst: Tensor, src: Tensor, repeat_times: Integer, dst_blk_stride: Integer, dst_rep_stride: Integer
    ) -> None:
        """Each repeat takes eight elements, and fills a block with each."""
        self._check_in_ub("vbcb", dst, src)
        chip, dtype = self._recorder.chip, self._same_dtype("vbcb", dst, src)
        listed = 2 * short_dtype(dtype) in chip.intrinsics.get("vbrcb", ())
        require(listed, f"{chip.name} has no vbcb for {dtype}", "unsupported")
        arguments = {
            **mask_fields(lane_count(dst), lane_count(dst)),
            **repeat_field(repeat_times),
            "dst_blk_stride": (dst_blk_stride, 0, U8),
            "dst_rep_stride": (dst_rep_stride, 0, U12),
        }
        self._record("vbcb", "V", copy_operands(dst, src), arguments, footprints.vector, roles=("dst", "seeds"))
