"""The activations on the Vector unit, in float32, for a result that is rounded to float16.

Each is x / (1 + exp(−x · P(x²))). That takes fewer passes than the form in gelu.py, and is exact enough for float16.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

from tbe.common import platform

from ..idioms.program import FLOAT32_LANES, Integer, Program, Tensor
from .gelu import QUICK_SLOPE, TANH_CUBIC, TANH_LINEAR


class Form(NamedTuple):
    polynomial: tuple[float, ...]  # P, highest power first. x · P(x²) rises, and is finite for every float16
    floor: float  # of x. Here exp is still finite, and the result is zero even times the largest float16


FORMS = {
    "silu": Form((1.0,), -64.0),
    "gelu_sigmoid": Form((QUICK_SLOPE,), -40.0),
    "gelu_tanh": Form((TANH_CUBIC, TANH_LINEAR), -9.0),
    # The shortest minimax fit that rounds to within one float16 step, and 0.1%, of GELU.
    "gelu": Form((2.99410894e-07, -4.26772163e-06, -0.000797807815, 0.0748998071, 1.59365824), -8.0),
}

_UNARY_STRIDES = (1, 1, 8, 8)  # block strides, then repeat strides, of dense float32 operands
_BINARY_STRIDES = (1, 1, 1, 8, 8, 8)
_WIDENING_STRIDES = (1, 1, 8, 4)


class Activation:
    """Works on up to `capacity` values, at most 255 repeats, in three float32 buffers."""

    def __init__(self, program: Program, name: str, capacity: int) -> None:
        self._tik, self._form = program.tik, FORMS[name]
        self.buffers = [program.buffer(name, "float32", capacity) for name in ("values", "squares", "series")]
        self.values = self.buffers[0]
        self._floor = None
        if not platform.api_check_support("tik.vmaxs", "float32"):  # the 910A compares with a repeat full of it
            self._floor = program.buffer("floor", "float32", FLOAT32_LANES)
            self._tik.vector_dup(FLOAT32_LANES, self._floor, self._form.floor, 1, 1, 8)

    def apply(self, sources: Sequence[Tensor], repeats: Integer) -> None:
        """Leave in `values` the activation of the first float16 source, times any other."""
        tik, (x, squares, series) = self._tik, self.buffers
        tik.vconv(FLOAT32_LANES, "", x, sources[0], repeats, *_WIDENING_STRIDES)
        if self._floor is None:
            tik.vmaxs(FLOAT32_LANES, x, x, self._form.floor, repeats, *_UNARY_STRIDES)
        else:
            tik.vmax(FLOAT32_LANES, x, x, self._floor, repeats, 1, 1, 1, 8, 8, 0)
        highest, *lower = self._form.polynomial
        if lower:
            tik.vmul(FLOAT32_LANES, squares, x, x, repeats, *_BINARY_STRIDES)
        first, *factors = [squares] * len(lower) + [x]
        tik.vmuls(FLOAT32_LANES, series, first, -highest, repeats, *_UNARY_STRIDES)
        for coefficient, factor in zip(lower, factors):
            tik.vadds(FLOAT32_LANES, series, series, -coefficient, repeats, *_UNARY_STRIDES)
            tik.vmul(FLOAT32_LANES, series, series, factor, repeats, *_BINARY_STRIDES)
        for source in sources[1:]:  # as early as there is room, so that the next values may load
            tik.vconv(FLOAT32_LANES, "", squares, source, repeats, *_WIDENING_STRIDES)
            tik.vmul(FLOAT32_LANES, x, x, squares, repeats, *_BINARY_STRIDES)
        tik.vexp(FLOAT32_LANES, series, series, repeats, *_UNARY_STRIDES)
        tik.vadds(FLOAT32_LANES, series, series, 1.0, repeats, *_UNARY_STRIDES)
        tik.vdiv(FLOAT32_LANES, x, x, series, repeats, *_BINARY_STRIDES)
