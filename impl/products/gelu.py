"""GELU and SiLU in float32, in a form that neither overflows nor cancels in either tail.

Each is x times a symmetric distribution function. With a = |x| and Q(a) the probability beyond a:

    activation(x) = max(x, 0) − a · Q(a)
    silu           Q(a) = e / (1 + e)      with e = exp(−a)
    gelu_sigmoid   the same                with e = exp(−a · QUICK_SLOPE)
    gelu_tanh      the same                with e = exp(−a · (TANH_LINEAR + TANH_CUBIC · a²))
    gelu           Q(a) = exp(−a² / 2) · t · P(t)      with t = ERF_SHIFT / (ERF_SHIFT + a)

The slope is Q(a) + a · dQ/da for negative x, and 1 minus that for positive x.
The chips have no tanh or erf instruction, and 1 + tanh(u) would lose every digit for negative x.
"""

from __future__ import annotations

import math
from typing import Any

from tbe import dsl, tvm

# The activation that each value of `approximate` names.
GELU_FORMS = {"none": "gelu", "tanh": "gelu_tanh", "sigmoid": "gelu_sigmoid"}

# Every Q is zero in float32 from here on. The clamp keeps a² finite, and ∞ · 0 away.
TAIL_END = 110.0

# A ramp this narrow stands for the step from one side's slope to the other's. Within it both are 1/2 in float32.
STEP_WIDTH = 2.0**-40

NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)
QUICK_SLOPE = 1.702
TANH_LINEAR = 2 * math.sqrt(2 / math.pi)
TANH_CUBIC = TANH_LINEAR * 0.044715

# A minimax fit on [0, 14] with a relative error of 1.3e-7. Highest power first.
ERF_SHIFT = 4.25
ERF_POLYNOMIAL = (
    -0.0634438598,
    0.206407671,
    -0.140197061,
    0.175336922,
    0.0376599653,
    0.0974986031,
    0.0928161031,
    0.0939215965,
)


def activate(x: Any, activation: str, calls: Any = dsl) -> Any:
    """`calls` is `tbe.dsl`, or the recorder of idioms/elementwise.py."""
    a = calls.vmins(calls.vabs(x), TAIL_END)
    tail = calls.vmul(*_erf_factors(a, calls)) if activation == "gelu" else _logistic_tail(a, activation, calls)
    return calls.vsub(calls.vmaxs(x, 0.0), calls.vmul(a, tail))


def activate_with_slope(x: Any, activation: str, calls: Any) -> tuple[Any, Any]:
    a = calls.vmins(calls.vabs(x), TAIL_END)
    if activation == "gelu":
        bell, series = _erf_factors(a, calls)
        tail, derivative = calls.vmul(bell, series), calls.vmuls(bell, -NORMAL_PEAK)
    else:
        tail = _logistic_tail(a, activation, calls)
        derivative = calls.vmul(tail, calls.vadds(tail, -1.0))  # so far by the exponent. Q ≤ 1/2, so nothing cancels
        if activation == "gelu_tanh":
            rate = calls.vadds(calls.vmuls(calls.vmul(a, a), 3 * TANH_CUBIC), TANH_LINEAR)
            derivative = calls.vmul(derivative, rate)
        elif activation == "gelu_sigmoid":
            derivative = calls.vmuls(derivative, QUICK_SLOPE)
    left_slope, positive = calls.vadd(calls.vmul(a, derivative), tail), calls.vmaxs(x, 0.0)
    step = calls.vmuls(calls.vmins(positive, STEP_WIDTH), 1 / STEP_WIDTH)
    slope = calls.vadd(calls.vmul(step, calls.vadds(calls.vmuls(left_slope, -2.0), 1.0)), left_slope)
    return calls.vsub(positive, calls.vmul(a, tail)), slope


def _logistic_tail(a: Any, activation: str, calls: Any) -> Any:
    if activation == "gelu_tanh":
        exponent = calls.vmul(a, calls.vadds(calls.vmuls(calls.vmul(a, a), -TANH_CUBIC), -TANH_LINEAR))
    else:
        exponent = calls.vmuls(a, -{"silu": 1.0, "gelu_sigmoid": QUICK_SLOPE}[activation])
    e = calls.vexp(exponent)
    return calls.vdiv(e, calls.vadds(e, 1.0))


def _erf_factors(a: Any, calls: Any) -> tuple[Any, Any]:
    """exp(−a² / 2) and t · P(t)."""
    shift = calls.broadcast(tvm.const(ERF_SHIFT, "float32"), a.shape)
    t = calls.vdiv(shift, calls.vadds(a, ERF_SHIFT))
    series = calls.vmuls(t, ERF_POLYNOMIAL[0])
    for coefficient in ERF_POLYNOMIAL[1:]:
        series = calls.vmul(calls.vadds(series, coefficient), t)
    return calls.vexp(calls.vmuls(calls.vmul(a, a), -0.5)), series
