"""Moves between memories."""

from typing import Any

from tbe_ops.emulator.tbe.tik import footprints
from tbe_ops.emulator.tbe.tik.arithmetic import DTYPES
from tbe_ops.emulator.tbe.tik.calls import U12, U16, Instructions
from tbe_ops.emulator.tbe.tik.expression import Expr, Integer
from tbe_ops.emulator.tbe.tik.program import BLOCK, Call, CallOperand, Pipe
from tbe_ops.emulator.tbe.tik.recorder import here, not_emulated, only_defaults, require
from tbe_ops.emulator.tbe.tik.tensor import Tensor
from tbe_ops.emulator.tbe.tik_support import ATOMIC_DTYPES

MAX_SID = 15
MAX_PAD_BURST = 2**21 - 1
MAX_ND_ROWS = 2**14
# (source, destination) -> the pipe, and the chip table's entry where not every chip has the path
_PATHS: dict[tuple[str, ...], tuple[Pipe, str | None]] = {
    ("GM", "UB"): ("MTE2", None),
    ("GM", "L1"): ("MTE2", None),
    ("UB", "GM"): ("MTE3", None),
    ("UB", "UB"): ("V", None),
    ("UB", "L1"): ("MTE3", "data_move_ub2l1"),
    ("L1", "UB"): ("MTE1", "data_move_l12ub"),
    ("L1", "GM"): ("MTE3", "data_move_l12out"),
    ("L0C", "UB"): ("V", "data_move_l0c2ub"),
    ("UB", "L0C"): ("V", "data_move_l0c2ub"),
}


def copy_operands(dst: Tensor, src: Tensor) -> tuple[CallOperand, CallOperand]:
    return dst._operand(writes=True), src._operand(reads=True)


class MoveCalls(Instructions):
    def _path(self, call: str, dst: Tensor, src: Tensor) -> Pipe:
        path, chip = self._scopes(call, src, dst), self._recorder.chip
        require(path in _PATHS, f"{call} does not go from {path[0]} to {path[1]}", "unsupported")
        pipe, entry = _PATHS[path]
        require(
            not entry or entry in chip.intrinsics, f"{chip.name} has no path from {' to '.join(path)}", "unsupported"
        )
        return pipe

    def set_atomic_add(self, mode: int | str) -> None:
        """Until mode 0, a move to GM adds to what is there. Any other mode names the dtype."""
        name, recorder = "set_atomic_add", self._recorder
        only_defaults(name, mode_in_a_Scalar=isinstance(mode, Expr))
        modes: dict[int | str, str | None] = {0: None, **dict(enumerate(ATOMIC_DTYPES, 1))}
        modes |= {dtype: dtype for dtype in ATOMIC_DTYPES}
        require(isinstance(mode, int | str) and mode in modes, f"{mode!r} is no mode of {name}")
        recorder.atomic_dtype = dtype = modes[mode]
        recorder.check_support(name, dtype or "")
        recorder.emit(Call(name, "S", (), {}, {}, footprints.element, here(), {"dtype": dtype}))

    def data_move(
        self,
        dst: Tensor,
        src: Tensor,
        sid: Integer,
        nburst: Integer,
        burst: Integer,
        src_stride: Integer,
        dst_stride: Integer,
        *args: Any,
        **argv: Any,
    ) -> None:
        pipe = self._path("data_move", dst, src)
        if "L0C" in self._scopes("data_move", dst, src):
            converts = dst.dtype != src.dtype
            only_defaults("data_move", conversion=argv or (args or (0,)) != (int(converts),))
            self.tensor_mov(dst, src, "m", nburst, burst, dst_stride, src_stride)
            return
        only_defaults("data_move", further_arguments=args or argv)
        arguments = {
            "sid": (sid, 0, MAX_SID),
            "nburst": (nburst, 1, U12),
            "burst": (burst, 1, U16),
            "src_stride": (src_stride, 0, U16),
            "dst_stride": (dst_stride, 0, U16),
        }
        self._record("data_move", pipe, copy_operands(dst, src), arguments, footprints.data_move)

    def data_move_pad(
        self,
        dst: Tensor,
        src: Tensor,
        nburst: Integer,
        burst: Integer,
        dst_gap: Integer,
        src_gap: Integer,
        right_padding: Integer = 0,
        left_padding: Integer = 0,
        padding_value: Any = None,
    ) -> None:
        name = "data_move_pad"
        path = self._scopes(name, src, dst)
        self._recorder.check_support(name, self._same_dtype(name, dst, src))
        require(set(path) == {"GM", "UB"}, f"{name} goes only between GM and UB", "unsupported")
        loads = path[0] == "GM"
        pads = any(not isinstance(padding, int) or padding for padding in (left_padding, right_padding))
        require(pads == (padding_value is not None), f"{name} takes a padding_value exactly when it pads")
        require(loads or not pads, f"{name} cannot pad on the way to GM")
        most_padding, gm_gap = BLOCK // DTYPES[dst.dtype].itemsize, 2**32 - 1
        arguments = {
            "nburst": (nburst, 1, U12),
            "burst": (burst, 1, MAX_PAD_BURST),
            "dst_gap": (dst_gap, 0, U16 if loads else gm_gap),
            "src_gap": (src_gap, 0, gm_gap if loads else U16),
            "right_padding": (right_padding, 0, most_padding),
            "left_padding": (left_padding, 0, most_padding),
        }
        value = self._scalar_operand(name, padding_value, dst.dtype) if pads else "None"
        self._record(name, _PATHS[path][0], copy_operands(dst, src), arguments, footprints.data_move_pad, value)

    def data_move_multi_nd2nz(
        self,
        dst: Tensor,
        src: Tensor,
        nd_num: Integer,
        nd_n: Integer,
        nd_d: Integer,
        src_nd_stride: Integer,
        src_n_stride: Integer,
        dst_c0_stride: Integer,
        dst_n_stride: Integer,
        dst_nd_stride: Integer,
    ) -> None:
        name = "data_move_multi_nd2nz"
        require(self._scopes(name, src, dst) == ("GM", "L1"), f"{name} goes only from GM to L1", "unsupported")
        self._recorder.check_support(name, self._same_dtype(name, dst, src))
        if isinstance(nd_n, int) and isinstance(dst_nd_stride, int):
            strip = nd_n * BLOCK // DTYPES[dst.dtype].itemsize
            require(dst_nd_stride >= strip, f"dst_nd_stride must cover a strip of {strip}, even for one matrix")
        if isinstance(nd_n, int) and isinstance(dst_c0_stride, int):
            require(dst_c0_stride >= nd_n, f"dst_c0_stride must be at least the {nd_n} rows")
        arguments = {
            "nd_num": (nd_num, 0, U12),
            "nd_n": (nd_n, 0, MAX_ND_ROWS),
            "nd_d": (nd_d, 0, U16),
            "src_nd_stride": (src_nd_stride, 0, U16),
            "src_n_stride": (src_n_stride, 1, U16),
            "dst_c0_stride": (dst_c0_stride, 1, MAX_ND_ROWS),
            "dst_n_stride": (dst_n_stride, 1, MAX_ND_ROWS),
            "dst_nd_stride": (dst_nd_stride, 1, U16),
        }
        self._record(name, "MTE2", copy_operands(dst, src), arguments, footprints.nd_to_nz)

    def tensor_mov(
        self,
        dst: Tensor,
        src: Tensor,
        block_mode: str,
        nburst: Integer,
        burst_len: Integer,
        dst_stride: Integer,
        src_stride: Integer,
        deqscale: Any = None,
        sid_store_mode: int = 0,
        relu: bool = False,
        pad_mode: Any = None,
        pad_value: Any = None,
        onthefly_mode: int = 0,
        src_onthefly: Any = None,
        src_onthefly_stride: int = 0,
    ) -> None:
        name = "tensor_mov"
        unset = all(option is None for option in (deqscale, pad_mode, pad_value, src_onthefly))
        only_defaults(name, options=not unset or sid_store_mode or relu or onthefly_mode or src_onthefly_stride)
        if set(self._scopes(name, src, dst)) != {"L0C", "UB"} or block_mode != "m":
            raise not_emulated(f'{name} other than between L0C and UB in block mode "m"')
        pipe = self._path(name, dst, src)
        converts = (src._buffer.scope, src.dtype, dst.dtype) == ("L0C", "float32", "float16")
        require(converts or src.dtype == dst.dtype, f"{name} cannot turn {src.dtype} into {dst.dtype}", "unsupported")
        arguments = {
            "nburst": (nburst, 1, U12),
            "burst_len": (burst_len, 1, U16),
            "dst_stride": (dst_stride, 0, U16),
            "src_stride": (src_stride, 0, U16),
        }
        self._record(name, pipe, copy_operands(dst, src), arguments, footprints.tensor_mov)
