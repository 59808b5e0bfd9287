"""Judging a fused model's outputs against the original's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tbe_ops.core.errors import ArgumentError

# The largest difference that verification accepts, as a share of an output's largest value, by the coarsest dtype
# that a fused node works in. The two models round at different places, and later layers amplify that.
TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}

_SAMPLE_LIMIT_LOG2 = 28  # elements in one random input: 2 GiB while they are drawn as float64


@dataclass(frozen=True)
class Verification:
    """Both models were run on the same inputs."""

    errors: dict[str, float]  # by output: the largest difference, as a share of the original's largest value
    tolerance: float

    @property
    def passed(self) -> bool:
        return all(error <= self.tolerance for error in self.errors.values())


def check_sample_size(model: Path, name: str, shape: Sequence[int]) -> None:
    if math.prod(shape) > 2**_SAMPLE_LIMIT_LOG2:
        raise ArgumentError(
            f"{model}: its input {name!r} of shape {list(shape)} is past verification's limit of "
            f"2^{_SAMPLE_LIMIT_LOG2} elements; export it with smaller or open sizes, or fuse it without verifying"
        )


def compare(expected: Mapping[str, np.ndarray], actual: Mapping[str, np.ndarray], tolerance: float) -> Verification:
    """Judge the fused model's outputs against the original's."""
    return Verification({name: _error(value, actual[name]) for name, value in expected.items()}, tolerance)


def _error(expected: np.ndarray, actual: np.ndarray) -> float:
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return np.inf
    if expected.dtype.kind in "biuOSU":
        return 0.0 if np.array_equal(expected, actual) else np.inf
    expected, actual = expected.astype("float64"), actual.astype("float64")
    finite = np.isfinite(expected)
    if not np.isfinite(actual[finite]).all() or not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
        return np.inf
    difference = np.abs(expected[finite] - actual[finite]).max(initial=0)
    return float(difference / (np.abs(expected[finite]).max(initial=0) or 1))
