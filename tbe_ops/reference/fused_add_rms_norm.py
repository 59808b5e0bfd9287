from collections.abc import Iterator

import numpy as np

from tbe_ops.core.cases import Case
from tbe_ops.operators.norms.reference import Axis, norm_cases, normalise


def add_rms_norm(
    x: np.ndarray, residual: np.ndarray, gamma: np.ndarray | None = None, *, axis: Axis = -1, epsilon: float = 1e-6
) -> tuple[np.ndarray, np.ndarray]:
    total = x.astype(np.float64) + residual.astype(np.float64)
    return normalise(total, gamma, None, axis, epsilon, centre=False), total


def cases() -> Iterator[Case]:
    return norm_cases("x", "residual", "gamma")
