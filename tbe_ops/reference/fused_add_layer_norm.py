from collections.abc import Iterator

import numpy as np

from tbe_ops.core.cases import Case
from tbe_ops.operators.norms.reference import Axis, norm_cases, normalise


def add_layer_norm(
    x: np.ndarray,
    residual: np.ndarray,
    gamma: np.ndarray | None = None,
    beta: np.ndarray | None = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-5,
) -> tuple[np.ndarray, np.ndarray]:
    total = x.astype(np.float64) + residual.astype(np.float64)
    return normalise(total, gamma, beta, axis, epsilon, centre=True), total


def cases() -> Iterator[Case]:
    return norm_cases("x", "residual", "gamma", "beta")
