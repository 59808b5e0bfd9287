"""The Scalar unit's arithmetic: the names that a program's expressions may use."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import ml_dtypes
import numpy as np

from tbe_ops.emulator.tbe.tik.trap import Trap

INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
FLOATS = ("float16", "bfloat16", "float32")
DTYPES: dict[str, np.dtype] = {
    name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in (*INTEGERS, *FLOATS, "bool")
}
RANGES = {name: (int(np.iinfo(name).min), int(np.iinfo(name).max)) for name in INTEGERS}


class _Undefined:
    """A Scalar that was never set, or was loaded from undefined bytes. It spreads, and traps once it matters."""

    def _spread(self, *_: object) -> "_Undefined":
        return self

    def _trap(self, *_: object) -> NoReturn:
        raise Trap("uninitialised", "an undefined Scalar decides a branch, a loop, an address or a field")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __invert__ = __abs__ = _spread
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = _spread
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _spread
    __bool__ = __index__ = __hash__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _trap


UNDEFINED: Any = _Undefined()


def _spreading(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: UNDEFINED if any(value is UNDEFINED for value in values) else function(*values)


def _integer(dtype: str) -> Callable[[Any], Any]:
    low, high = RANGES[dtype]

    def fit(value: Any) -> Any:
        if value is UNDEFINED or low <= value <= high:
            return value
        if low == 0:
            return value & high  # C defines unsigned arithmetic to wrap
        raise Trap("overflow", f"{value} does not fit {dtype}; compute addresses in int64")

    return fit


def _float(dtype: str) -> Callable[[Any], Any]:
    def fit(value: Any) -> float:
        with np.errstate(over="ignore"):
            return float(DTYPES[dtype].type(value))

    return _spreading(fit)


def quotient(a: Any, b: Any) -> Any:
    if a is UNDEFINED or b is UNDEFINED:
        return UNDEFINED
    if b == 0:
        raise Trap("arithmetic", f"{a} is divided by zero")
    if (a < 0) != (b < 0) and a % b:
        raise Trap("arithmetic", f"{a} divided by {b} rounds down in Python and toward zero on the chip")
    return a // b


def remainder(a: Any, b: Any) -> Any:
    return a - quotient(a, b) * b


def _ratio(a: float, b: float) -> float:
    with np.errstate(all="ignore"):
        return float(np.float64(a) / b)


def _root(value: Any) -> Any:
    if value < 0:
        raise Trap("arithmetic", f"the square root of {value} is not defined")
    return math.isqrt(value) if isinstance(value, int) else math.sqrt(value)


def _truncated(value: float) -> int:
    if not math.isfinite(value):
        raise Trap("overflow", f"{value} is no integer")
    return int(value)


_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("", "r"), np.rint),
    "f": np.floor,
    "c": np.ceil,
    "z": np.trunc,
    "a": lambda values: np.trunc(values + np.copysign(0.5, values)),
}


def to_integers(values: Any, rounding: str, dtype: str) -> np.ndarray:
    """A conversion instruction: it saturates, and NaN gives 0. `rounding` is the mode's letter."""
    rounded = _ROUNDINGS[rounding](np.nan_to_num(np.asarray(values, np.float64)))
    return np.clip(rounded, *RANGES[dtype]).astype(dtype)


NAMES: dict[str, Any] = {
    **{dtype: _integer(dtype) for dtype in INTEGERS},
    **{dtype: _float(dtype) for dtype in FLOATS},
    "UNDEFINED": UNDEFINED,
    "inf": math.inf,
    "nan": math.nan,
    "quotient": quotient,
    "remainder": remainder,
    "ratio": _spreading(_ratio),
    "least": _spreading(min),
    "greatest": _spreading(max),
    "root": _spreading(_root),
    "truncate": _spreading(_truncated),
    "rounded": _spreading(lambda value, rounding: int(to_integers(value, rounding, "int32"))),
}
