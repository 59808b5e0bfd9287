"""The derivatives of a product's left factor, in any framework. MindSpore compiles this source in GRAPH_MODE."""

from collections.abc import Callable
from math import pi, sqrt
from typing import Any

_FLAT = 110.0  # beyond it every slope is 0 or 1 in float32, and a cube could overflow
_SQRT_HALF, _NORMAL_PEAK = sqrt(0.5), 1 / sqrt(2 * pi)

# These are x · sigmoid(linear · x + cubic · x³). The others are the erf form.
_TANH = (sqrt(8 / pi), sqrt(8 / pi) * 0.044715)
_LOGISTIC = {"silu": (1.0, 0.0), "sigmoid": (1.702, 0.0), "tanh": _TANH, "gelu_tanh": _TANH}


def left_factor(math: Any, form: str) -> Callable[[Any], tuple[Any, tuple[Any, ...]]]:
    """A function from (x,) or (gate, up) to the activated value and its derivative by each of them.

    `math` has the framework's functions, and `form` is an `activation` or an `approximate`. Nothing is computed as
    1 − sigmoid, 1 + tanh or 1 + erf, which cancel in a tail.
    """
    maximum, minimum, sigmoid, exp, erfc = math.maximum, math.minimum, math.sigmoid, math.exp, math.erfc
    linear, cubic = _LOGISTIC.get(form, (0.0, 0.0))

    def value_and_slopes(inputs: Any) -> tuple[Any, tuple[Any, ...]]:
        x = maximum(inputs[0], -_FLAT)
        near = minimum(x, _FLAT)
        if linear:
            bend = cubic * near * near if cubic else 0.0
            inner = near * (linear + bend)
            share = sigmoid(inner)
            density = share * sigmoid(-inner) * (linear + 3 * bend)
        else:
            share = 0.5 * erfc(near * -_SQRT_HALF)
            density = exp(-0.5 * near * near) * _NORMAL_PEAK
        value, slope = x * share, share + near * density
        if len(inputs) == 1:
            return value, (slope,)
        return value * inputs[1], (slope * inputs[1], value)

    return value_and_slopes
