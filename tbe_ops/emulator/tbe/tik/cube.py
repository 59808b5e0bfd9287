"""The Cube: loading its operands, the product, and the way out of L0C."""

from typing import Any

from tbe_ops.emulator.tbe.common import platform
from tbe_ops.emulator.tbe.tik import footprints
from tbe_ops.emulator.tbe.tik.calls import U8, U12, U16
from tbe_ops.emulator.tbe.tik.control import ControlCalls
from tbe_ops.emulator.tbe.tik.expression import Integer
from tbe_ops.emulator.tbe.tik.footprints import FRACTAL, SIDE, TILE
from tbe_ops.emulator.tbe.tik.moves import MAX_SID, copy_operands
from tbe_ops.emulator.tbe.tik.program import Pipe
from tbe_ops.emulator.tbe.tik.recorder import not_emulated, only_defaults, require
from tbe_ops.emulator.tbe.tik.tensor import Tensor
from tbe_ops.emulator.tbe.tik_support import short_dtype, tik_dtypes

_LOADS = {("L1", "L0A"), ("L1", "L0B"), ("GM", "L1"), ("GM", "L0A"), ("GM", "L0B")}
_PRODUCTS = ("f32f16f16", "f16f16f16", "f32f32f32", "s32s8s8")  # result, A, B
_TO_FLOAT16 = {"mode": "fp322fp16", "mode_param": None}


class CubeCalls(ControlCalls):
    def load2dv1(
        self,
        dst: Tensor,
        src: Tensor,
        index: Integer,
        repeat_times: Integer,
        src_stride: Integer,
        sid: Integer,
        if_transpose: bool = False,
        addr_mode: Any = None,
    ) -> None:
        only_defaults("load2dv1", addr_mode=addr_mode)
        self._load2d("load2dv1", dst, src, index, repeat_times, 0, src_stride, sid, if_transpose)

    def load2dv2(
        self,
        dst: Tensor,
        src: Tensor,
        start_index: Integer,
        repeat_times: Integer,
        dst_gap: Integer,
        src_stride: Integer,
        sid: Integer,
        if_transpose: bool = False,
        addr_mode: Any = None,
    ) -> None:
        only_defaults("load2dv2", addr_mode=addr_mode)
        self._load2d("load2dv2", dst, src, start_index, repeat_times, dst_gap, src_stride, sid, if_transpose)

    def _load2d(
        self,
        name: str,
        dst: Tensor,
        src: Tensor,
        start_index: Integer,
        repeat_times: Integer,
        dst_gap: Integer,
        src_stride: Integer,
        sid: Integer,
        transpose: bool,
    ) -> None:
        path = self._scopes(name, src, dst)
        self._recorder.check_support(name, self._same_dtype(name, dst, src))
        require(path in _LOADS, f"{name} does not go from {path[0]} to {path[1]}", "unsupported")
        require(isinstance(transpose, bool), f"{name}'s if_transpose must be a bool")
        can_transpose = path[0] == "L1" and dst.dtype == "float16"
        require(can_transpose or not transpose, f"{name} transposes only float16 from L1", "unsupported")
        arguments = {
            "start_index": (start_index, 0, U16),
            "repeat_times": (repeat_times, 1, U8),
            "dst_gap": (dst_gap, 0, U16),
            "src_stride": (src_stride, 0, U16),
            "sid": (sid, 0, MAX_SID),
        }
        pipe: Pipe = "MTE1" if path[0] == "L1" else "MTE2"
        self._record("load2d", pipe, copy_operands(dst, src), arguments, footprints.load2d, transpose=transpose)

    def mmad(
        self,
        dst_fm: Tensor,
        src_fm: Tensor,
        src_filter: Tensor,
        matrix_m: Integer,
        matrix_k: Integer,
        matrix_n: Integer,
        is_bias: int,
        fm_offset: int = 0,
        en_weight_offset: bool = False,
        smask: Any = None,
        en_small_channel: bool = False,
        en_small_k: bool = False,
        en_ssparse: bool = False,
        en_winograd_a: bool = False,
        en_winograd_b: bool = False,
        bias_tensor: Any = None,
    ) -> None:
        modes = fm_offset, en_weight_offset, en_small_channel, en_small_k, en_ssparse, en_winograd_a, en_winograd_b
        only_defaults("mmad", convolution_modes=any(modes) or smask is not None, bias_tensor=bias_tensor is not None)
        tensors = dst_fm, src_fm, src_filter
        require(self._scopes("mmad", *tensors) == ("L0C", "L0A", "L0B"), "mmad's operands are in L0C, L0A and L0B")
        product = "".join(short_dtype(tensor.dtype) for tensor in tensors)
        self._recorder.check_support("mmad", product)
        if product not in _PRODUCTS:
            raise not_emulated(f"mmad for {product}")
        require(isinstance(is_bias, int) and is_bias in (0, 1), "mmad's is_bias must be the constant 0 or 1")
        operands = (
            dst_fm._operand(reads=bool(is_bias), writes=True),
            src_fm._operand(reads=True),
            src_filter._operand(reads=True),
        )
        arguments = {"matrix_m": (matrix_m, 0, U12), "matrix_k": (matrix_k, 0, U12), "matrix_n": (matrix_n, 0, U12)}
        self._record("mmad", "M", operands, arguments, footprints.mmad, accumulate=bool(is_bias))

    def matmul(
        self, dst: Tensor, a: Tensor, b: Tensor, m: int, k: int, n: int, init_l1out: bool = True, bias: Any = None
    ) -> None:
        """a is [k1, m, 16] and b is [k1, n, 16]. CANN tiles all three axes; this tiles k, in hidden L0 tensors."""
        require(self._scopes("matmul", dst, a, b) == ("L0C", "L1", "L1"), "matmul's operands are in L1_OUT, L1 and L1")
        require(all(isinstance(size, int) and size > 0 for size in (m, k, n)), "matmul's sizes are positive ints")
        chip = self._recorder.chip
        m1, k1, n1 = (-(-size // SIDE) for size in (m, k, n))
        step = min(k1, chip.l0a_size // FRACTAL // m1, chip.l0b_size // FRACTAL // n1)
        only_defaults("matmul", bias=bias is not None, integer_form=a.dtype != "float16", size=not step or m == 1)
        load = "load2dv2" if tik_dtypes(chip, "load2dv2") else "load2dv1"
        for first in range(0, k1, step):
            depth = min(step, k1 - first)
            with self.new_stmt_scope():
                left = self.Tensor(a.dtype, (m1, depth, TILE), platform.scope_ca, "matmul_a")
                right = self.Tensor(b.dtype, (depth, n1, TILE), platform.scope_cb, "matmul_b")
                for row in range(m1):
                    self._load2d(load, left[row, 0, 0], a, first * m1 + row, depth, 0, m1, 0, False)
                self._load2d(load, right, b, first * n1, depth * n1, 0, 1, 0, False)
                exact = min(depth * SIDE, k - first * SIDE)
                self.mmad(dst, left, right, m, exact, n, int(first > 0 or not init_l1out))

    def fixpipe(
        self,
        dst: Tensor,
        src: Tensor,
        cburst_num: int,
        burst_len: int,
        dst_stride: int,
        src_stride: int,
        extend_params: dict[str, Any] | None = None,
    ) -> None:
        require(self._scopes("fixpipe", src, dst) == ("L0C", "GM"), "fixpipe goes only from L0C to GM", "unsupported")
        options = {key: value for key, value in (extend_params or {}).items() if value is not None}
        conversion = options.pop("quantize_params", None)
        if options or conversion not in (None, _TO_FLOAT16):
            raise not_emulated(f"fixpipe with {extend_params}")
        dtypes = [("float32", "float16")] if conversion else [("float32", "float32"), ("int32", "int32")]
        require((src.dtype, dst.dtype) in dtypes, f"this fixpipe mode does not turn {src.dtype} into {dst.dtype}")
        arguments = {
            "cburst_num": (cburst_num, 1, U12),
            "burst_len": (burst_len, 1, U16),
            "dst_stride": (dst_stride, 0, U16),
            "src_stride": (src_stride, 0, U16),
        }
        for name, (value, *_) in arguments.items():
            require(isinstance(value, int), f"fixpipe's {name} must be a Python int")
        direct = self._recorder.chip.cube_vector_split
        self._record("fixpipe", "FIX" if direct else "MTE3", copy_operands(dst, src), arguments, footprints.fixpipe)
        if not direct:
            with self.new_stmt_scope():  # the data passes through UB, at least one strip at a time
                self.Tensor(dst.dtype, (burst_len // 2, SIDE), platform.scope_ubuf, "fixpipe_strip")
