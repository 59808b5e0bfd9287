"""GELU on the Vector unit, in float32, for a result that is rounded to float16.

Both forms are x / (1 + exp(−x · P(x²))). That takes fewer passes than the form in gelu.py, and it can stop caring at
|x| = 6, because float16 has no number between GELU(−6) and zero.
"""

from __future__ import annotations

from tbe.common import platform

from ..idioms.program import FLOAT32_LANES, Integer, Program, Tensor
from .gelu import TANH_CUBIC, TANH_LINEAR

SATURATION = 6.0

# Highest power first. The erf one is a minimax fit, within 6.6e-5 of GELU: an eighth of float16's rounding error.
POLYNOMIALS = {
    "tanh": (TANH_CUBIC, TANH_LINEAR),
    "none": (1.49254743e-09, -1.3794858e-07, 4.9719867e-06, -7.80986121e-05, -0.000237516274, 0.073060763, 1.59549928),
}

_UNARY_STRIDES = (1, 1, 8, 8)  # block strides, then repeat strides, of dense float32 operands
_BINARY_STRIDES = (1, 1, 1, 8, 8, 8)


class Gelu:
    """Works on up to `capacity` values, at most 255 repeats, in three float32 buffers."""

    def __init__(self, program: Program, approximate: str, capacity: int) -> None:
        self._tik = program.tik
        self._polynomial = POLYNOMIALS[approximate]
        self.values, self._squares, self._series = (
            program.buffer(f"gelu_{name}", "float32", capacity) for name in ("values", "squares", "series")
        )
        # The 910A cannot compare with a scalar, so it compares with a repeat full of that scalar.
        self._bounds = {}
        if not platform.api_check_support("tik.vmaxs", "float32"):
            for name, bound in (("vmax", -SATURATION), ("vmin", SATURATION**2)):
                self._bounds[name] = program.buffer(f"gelu_{name}_bound", "float32", FLOAT32_LANES)
                self._tik.vector_dup(FLOAT32_LANES, self._bounds[name], bound, 1, 1, 8)

    def apply(self, source: Tensor, repeats: Integer) -> None:
        """Leave GELU of the float16 `source` in `values`."""
        tik, x, squares, series = self._tik, self.values, self._squares, self._series
        highest, *middle, constant = self._polynomial
        tik.vconv(FLOAT32_LANES, "", x, source, repeats, 1, 1, 8, 4)
        self._clamp("vmax", x, -SATURATION, repeats)
        tik.vmul(FLOAT32_LANES, squares, x, x, repeats, *_BINARY_STRIDES)
        if middle:  # a fit is worthless beyond its range, and its high powers would overflow
            self._clamp("vmin", squares, SATURATION**2, repeats)
        tik.vmuls(FLOAT32_LANES, series, squares, -highest, repeats, *_UNARY_STRIDES)
        for coefficient, factor in [*((value, squares) for value in middle), (constant, x)]:
            tik.vadds(FLOAT32_LANES, series, series, -coefficient, repeats, *_UNARY_STRIDES)
            tik.vmul(FLOAT32_LANES, series, series, factor, repeats, *_BINARY_STRIDES)
        tik.vexp(FLOAT32_LANES, series, series, repeats, *_UNARY_STRIDES)
        tik.vadds(FLOAT32_LANES, series, series, 1.0, repeats, *_UNARY_STRIDES)
        tik.vdiv(FLOAT32_LANES, x, x, series, repeats, *_BINARY_STRIDES)

    def _clamp(self, instruction: str, values: Tensor, bound: float, repeats: Integer) -> None:
        if self._bounds:
            operands = (values, values, self._bounds[instruction], repeats, 1, 1, 1, 8, 8, 0)
            getattr(self._tik, instruction)(FLOAT32_LANES, *operands)
        else:
            getattr(self._tik, instruction + "s")(FLOAT32_LANES, values, values, bound, repeats, *_UNARY_STRIDES)
