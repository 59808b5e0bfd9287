"""`vrec` and `vrsqrt`, which are good to about one part in 300 in either dtype.

Huawei publishes no algorithm. These take the middle of the input's interval in a table, and round the result to
eight binary places, as Arm's estimate instructions do. That gives every digit of the examples in Huawei's manuals.
"""

import numpy as np


def _middle(fraction: np.ndarray, steps: int | np.ndarray) -> np.ndarray:
    return (np.floor(fraction * steps) + 0.5) / steps


def _eight_bits(values: np.ndarray) -> np.ndarray:
    return np.rint(values * 256) / 256


def reciprocal(x: np.ndarray) -> np.ndarray:
    fraction, exponent = np.frexp(np.abs(x).astype(np.float64))
    estimate = np.ldexp(_eight_bits(1 / _middle(fraction, 512)), -exponent)
    return np.where(x == 0, 1 / x, np.copysign(estimate, x))


def reciprocal_root(x: np.ndarray) -> np.ndarray:
    fraction, exponent = np.frexp(x.astype(np.float64))
    odd = exponent % 2
    middle = _middle(np.ldexp(fraction, -odd), 256 << odd)
    return np.where(x > 0, np.ldexp(_eight_bits(middle**-0.5), -(exponent + odd) // 2), 1 / np.sqrt(x))
