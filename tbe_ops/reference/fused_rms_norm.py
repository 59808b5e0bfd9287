from collections.abc import Iterator

import numpy as np

from tbe_ops.core.cases import Case
from tbe_ops.operators.norms.reference import Axis, norm_cases, normalise


def rms_norm(x: np.ndarray, gamma: np.ndarray | None = None, *, axis: Axis = -1, epsilon: float = 1e-6) -> np.ndarray:
    return normalise(x, gamma, None, axis, epsilon, centre=False)


def cases() -> Iterator[Case]:
    return norm_cases("x", "gamma")
