"""Arithmetic on vectors of 16 numbers that LLVM has no single instruction for."""

import math
from collections.abc import Sequence

import numpy as np

from tbe_ops.backends.cpu.codegen.builder import LANES, VECTOR, Expr, TirBuilder, dtype_of, splat
from tbe_ops.emulator.apache_tvm import tirx

INTEGERS = f"int64x{LANES}"
_BITS = f"uint32x{LANES}"


def storage_dtype(dtype: str) -> str:
    """bfloat16 is moved as bits, because few CPUs convert it. A bool is a byte."""
    return {"bfloat16": "uint16", "bool": "uint8"}.get(dtype, dtype)


def widen(stored: Expr, dtype: str) -> Expr:
    """Every float is computed with as a float32, and every integer or bool as an int64."""
    if "float" not in dtype:
        return stored if dtype == "int64" else tirx.Cast(INTEGERS, stored)
    if dtype == "bfloat16":
        return tirx.reinterpret(VECTOR, tirx.Cast(_BITS, stored) << splat(16, "uint32"))
    return stored if dtype == "float32" else tirx.Cast(VECTOR, stored)


def narrow(b: TirBuilder, value: Expr, dtype: str) -> Expr:
    """Round to nearest, ties to even, into the storage type. An integer wraps around."""
    if dtype != "bfloat16":
        return value if dtype in ("float32", "int64") else tirx.Cast(f"{storage_dtype(dtype)}x{LANES}", value)
    if b.isa.has_bfloat16:  # this flushes results under 1e-38 to zero
        return b.call(f"uint16x{LANES}", "round_to_bfloat16", value)
    bits = b.let(tirx.reinterpret(_BITS, value))
    sixteen = splat(16, "uint32")
    high = (bits + ((bits >> sixteen) & splat(1, "uint32")) + splat(0x7FFF, "uint32")) >> sixteen
    # The carry would turn some NaNs into numbers.
    return tirx.Cast(f"uint16x{LANES}", tirx.Select(tirx.EQ(value, value), high, splat(0x7FC0, "uint32")))


def rounded(b: TirBuilder, value: Expr, dtype: str) -> Expr:
    """The value that `dtype` would hold. LLVM drops the widening again where it goes straight to memory."""
    return widen(narrow(b, b.let(value), dtype), dtype)


def pair(low: Expr, high: Expr) -> Expr:
    """Two vectors whose values are exact in bfloat16, in the two halves of each lane."""
    low, high = tirx.reinterpret(_BITS, low), tirx.reinterpret(_BITS, high)
    return tirx.reinterpret(VECTOR, (low >> splat(16, "uint32")) | high)


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(VECTOR, "llvm.fmuladd", a, b, c)


def unary(name: str, value: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(VECTOR, f"llvm.{name}", value)


def maximum(a: Expr, b: Expr) -> Expr:
    """One instruction on x86. A NaN in `a` comes through."""
    return tirx.Select(tirx.LT(a, b), b, a)


def minimum(a: Expr, b: Expr) -> Expr:
    return tirx.Select(tirx.GT(a, b), b, a)


def combine(kind: type, a: Expr, b: Expr) -> Expr:
    """`kind(a, b)` for a node such as `tirx.Max`. As in NumPy, a NaN on either side comes through."""
    if kind in (tirx.Max, tirx.Min) and dtype_of(a) == VECTOR:
        return tirx.Select(tirx.EQ(b, b), (maximum if kind is tirx.Max else minimum)(a, b), b)
    return kind(a, b)


def neutral(kind: type, dtype: str = "float32") -> Expr:
    """What a reduction starts from, and so its result for no terms."""
    if "float" in dtype:
        return splat({tirx.Add: 0.0, tirx.Mul: 1.0, tirx.Max: -math.inf, tirx.Min: math.inf}[kind])
    least, greatest = integer_range(dtype)
    return splat({tirx.Add: 0, tirx.Mul: 1, tirx.Max: least, tirx.Min: greatest}[kind], "int64")


def integer_range(dtype: str) -> tuple[int, int]:
    return (0, 1) if dtype == "bool" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def truncate(b: TirBuilder, value: Expr, dtype: str) -> Expr:
    """Floats to integers, towards zero. What is out of range gives the nearest integer of `dtype`, and NaN gives 0."""
    least, greatest = (splat(bound, "int64") for bound in integer_range(dtype))
    fits = tirx.LT(unary("fabs", value), splat(2.0**63))
    whole = b.let(tirx.Cast(INTEGERS, tirx.Select(fits, value, splat(0.0))))
    whole = tirx.Select(tirx.LE(value, splat(-(2.0**63))), least, tirx.Max(tirx.Min(whole, greatest), least))
    return tirx.Select(tirx.GE(value, splat(2.0**63)), greatest, whole)


def divide(b: TirBuilder, x: Expr, y: Expr, floors: bool) -> tuple[Expr, Expr]:
    """The quotient and the remainder of integers. As in NumPy, both are 0 where `y` is."""
    zero, one = splat(0, "int64"), splat(1, "int64")
    would_trap = tirx.Or(tirx.EQ(y, zero), tirx.EQ(y, splat(-1, "int64")))
    divisor = b.let(tirx.Select(would_trap, one, y))
    quotient, rest = b.let(tirx.Select(would_trap, x * y, tirx.Div(x, divisor))), b.let(tirx.Mod(x, divisor))
    if not floors:
        return quotient, rest
    is_rounded_up = tirx.And(tirx.NE(rest, zero), tirx.LT(rest ^ y, zero))
    return tirx.Select(is_rounded_up, quotient - one, quotient), tirx.Select(is_rounded_up, rest + y, rest)


def exp(b: TirBuilder, x: Expr) -> Expr:
    """e^x = 2^n · e^r with |r| ≤ ln(2)/2, within 2 ulp. Zero under 2^-126, and infinite from 2^127.5."""
    x = b.let(minimum(b.let(maximum(x, splat(-88.0))), splat(89.0)))
    # Adding 1.5 · 2^23 leaves the nearest integer in the low bits; 127 more makes it an exponent field.
    rounder = splat(1.5 * 2**23 + 127)
    biased = b.let(fma(x, splat(1 / math.log(2)), rounder))
    n = b.let(biased - rounder)
    ln2_high = 0.693359375  # has so few bits that n times it is exact
    r = b.let(fma(n, splat(ln2_high - math.log(2)), fma(n, splat(-ln2_high), x)))
    # A minimax fit within 3e-9, summed in pairs: one long chain of FMAs would leave the units waiting.
    c2, c3, c4, c5, c6 = map(splat, (0.499999934, 0.166665201, 0.0416683942, 0.00836878061, 0.0013814467))
    square = b.let(r * r)
    series = fma(fma(fma(c6, square, fma(c5, r, c4)), square, fma(c3, r, c2)), square, r + splat(1.0))
    return series * tirx.reinterpret(VECTOR, tirx.reinterpret(_BITS, biased) << splat(23, "uint32"))


def shuffle(vectors: Sequence[Expr], lanes: Sequence[int]) -> Expr:
    return tirx.Shuffle(list(vectors), [tirx.const(lane, "int32") for lane in lanes])


def fold_lanes(b: TirBuilder, value: Expr, kind: type = tirx.Add) -> Expr:
    """The sum, or other combination, of all lanes, in every lane."""
    for distance in (8, 4, 2, 1):
        value = b.let(combine(kind, value, b.let(shuffle([value], [lane ^ distance for lane in range(LANES)]))))
    return value


def transpose(b: TirBuilder, rows: Sequence[Expr]) -> list[Expr]:
    """Of a 16 × 16 block: each round swaps the off-diagonal squares of one size."""
    rows = list(rows)
    for size in (1, 2, 4, 8):
        upper = [lane - size + LANES if lane & size else lane for lane in range(LANES)]
        lower = [lane + LANES if lane & size else lane + size for lane in range(LANES)]
        for top in (row for row in range(LANES) if not row & size):
            pair = rows[top], rows[top + size]
            rows[top], rows[top + size] = b.let(shuffle(pair, upper)), b.let(shuffle(pair, lower))
    return rows
