"""GELU and SiLU in float32, in a form that neither overflows nor cancels in either tail.

Each is x times a symmetric distribution function. With a = |x| and Q(a) the probability beyond a:

    activation(x) = max(x, 0) − a · Q(a)
    silu           Q(a) = e / (1 + e)      with e = exp(−a)
    gelu_sigmoid   the same                with e = exp(−a · QUICK_SLOPE)
    gelu_tanh      the same                with e = exp(−a · (TANH_LINEAR + TANH_CUBIC · a²))
    gelu           Q(a) = exp(−a² / 2) · t · P(t)      with t = ERF_SHIFT / (ERF_SHIFT + a)

The chips have no tanh or erf instruction, and 1 + tanh(u) would lose every digit for negative x.
"""

from __future__ import annotations

import math

from tbe import dsl, tvm

# The activation that each value of `approximate` names.
GELU_FORMS = {"none": "gelu", "tanh": "gelu_tanh", "sigmoid": "gelu_sigmoid"}

# Every Q is zero in float32 from here on. The clamp keeps a² finite, and ∞ · 0 away.
TAIL_END = 110.0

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


def activate(x: tvm.Tensor, activation: str) -> tvm.Tensor:
    magnitude = dsl.vmins(dsl.vabs(x), TAIL_END)
    tail = _erf_tail(magnitude) if activation == "gelu" else _logistic_tail(magnitude, activation)
    return dsl.vsub(dsl.vmaxs(x, 0.0), dsl.vmul(magnitude, tail))


def _logistic_tail(a: tvm.Tensor, activation: str) -> tvm.Tensor:
    if activation == "gelu_tanh":
        exponent = dsl.vmul(a, dsl.vadds(dsl.vmuls(dsl.vmul(a, a), -TANH_CUBIC), -TANH_LINEAR))
    else:
        exponent = dsl.vmuls(a, -{"silu": 1.0, "gelu_sigmoid": QUICK_SLOPE}[activation])
    e = dsl.vexp(exponent)
    return dsl.vdiv(e, dsl.vadds(e, 1.0))


def _erf_tail(a: tvm.Tensor) -> tvm.Tensor:
    shift = dsl.broadcast(tvm.const(ERF_SHIFT, "float32"), a.shape)
    t = dsl.vdiv(shift, dsl.vadds(a, ERF_SHIFT))
    series = dsl.vmuls(t, ERF_POLYNOMIAL[0])
    for coefficient in ERF_POLYNOMIAL[1:]:
        series = dsl.vmul(dsl.vadds(series, coefficient), t)
    return dsl.vmul(dsl.vexp(dsl.vmuls(dsl.vmul(a, a), -0.5)), series)
