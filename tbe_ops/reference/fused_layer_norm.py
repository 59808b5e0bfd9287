from collections.abc import Iterator

import numpy as np

from tbe_ops.core.cases import Case
from tbe_ops.operators.norms.reference import Axis, norm_case, norm_cases, normalise


def layer_norm(
    x: np.ndarray,
    gamma: np.ndarray | None = None,
    beta: np.ndarray | None = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-5,
) -> np.ndarray:
    return normalise(x, gamma, beta, axis, epsilon, centre=True)


def cases() -> Iterator[Case]:
    inputs = "x", "gamma", "beta"
    yield from norm_cases(*inputs)
    # A plain float32 sum misses this mean.
    yield norm_case(inputs, (1, 3, 16384), "float32", mean=40000)
