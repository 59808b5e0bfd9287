"""What fusing a model did."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tbe_ops.core.errors import ArgumentError
from tbe_ops.fusion.fused_nodes import FusedModel

# The largest difference that verification accepts, as a share of an output's largest value, by the coarsest dtype
# that a fused node works in. The two models round at different places, and later layers amplify that.
TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}

_SAMPLE_LIMIT_LOG2 = 28  # elements in one random input: 2 GiB while they are drawn as float64


class NearMiss(NamedTuple):
    """Nodes that look like one of our operators and were left alone."""

    node: str
    operator: str
    reason: str


@dataclass(frozen=True)
class Verification:
    """Both models were run on the same inputs."""

    errors: dict[str, float]  # by output: the largest difference, as a share of the original's largest value
    tolerance: float

    @property
    def passed(self) -> bool:
        return all(error <= self.tolerance for error in self.errors.values())


@dataclass
class Report:
    """If verification did not pass, no output was written."""

    framework: str  # "onnx" or "tensorflow"
    fused: dict[str, int] = field(default_factory=dict)  # by operator type
    near_misses: list[NearMiss] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    inputs: dict[str, tuple[int, ...] | None] = field(default_factory=dict)  # -1: unknown size; None: unknown rank
    verification: Verification | None = None

    @property
    def totals(self) -> dict[str, int]:
        """By kind, such as "LayerNorm". A form with a residual add counts as its norm."""
        totals: Counter[str] = Counter()
        for op_type, count in self.fused.items():
            totals[op_type.removeprefix("Fused").removeprefix("Add")] += count
        return dict(totals)

    def to_json(self) -> dict[str, Any]:
        return {
            **asdict(self),
            "totals": self.totals,
            "near_misses": [miss._asdict() for miss in self.near_misses],
            "verification": self.verification and {**asdict(self.verification), "passed": self.verification.passed},
        }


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


class AlreadyFusedError(ArgumentError):
    """The model has our nodes. It cannot be fused again, but it can go to ATC; `report` describes it."""

    def __init__(self, model: Path, report: Report, fused: FusedModel) -> None:
        super().__init__(f"{model} is already fused: it has {', '.join(report.fused)}; give the original model")
        self.report, self.fused = report, fused
