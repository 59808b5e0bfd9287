"""Judging a fused model's outputs against the original's."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from tbe_ops.core.errors import ToolchainError

# The largest difference that verification accepts, as a share of an output's largest value, by the coarsest dtype
# that a fused node works in. The two models round at different places, and later layers amplify that.
TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}
# A nudge scales the first input of each fused node by this many of its dtype's epsilons. A difference that is at most
# _NUDGES times what that causes may be rounding alone.
_NUDGE, _NUDGES = 3, 4
_MASKED = -1e4  # and below: what models write for "never"

Outputs = Mapping[str, Any]  # arrays, or lists and dictionaries of them
Progress = Callable[[int], AbstractContextManager[Callable[[str], None]]]  # given the steps' number; call at each

_MANY_NODES, _MANY_BYTES = 1000, 64 << 20


class CannotVerifyError(ToolchainError):
    """There is no verdict on the fusion, either way."""

    def __str__(self) -> str:
        return f"cannot verify: {self.args[0]}"


@dataclass(frozen=True)
class Verification:
    """Both models were run on the same inputs."""

    errors: dict[str, float]  # by output: the largest difference, as a share of the original's largest value
    tolerance: float
    unchecked: dict[str, str] = field(default_factory=dict)  # why, by output or fused node
    inputs: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the shapes that were fed

    @property
    def passed(self) -> bool:
        return all(error <= self.tolerance for error in self.errors.values())


def no_progress(total: int) -> AbstractContextManager[Callable[[str], None]]:
    return nullcontext(lambda step: None)


def if_large(progress: Progress, nodes: int, size: int) -> Progress:
    """A small model is verified before anyone wonders."""
    return progress if nodes >= _MANY_NODES or size >= _MANY_BYTES else no_progress


def nudge_factor(dtype: Any) -> np.ndarray:
    return np.array(1 + _NUDGE * float(ml_dtypes.finfo(dtype).eps), dtype)


def compare(
    expected: Outputs,
    *runs: Outputs,
    tolerance: float,
    affected: Collection[str] = (),
    run_again: Callable[[], Outputs] | None = None,
    run_nudged: Callable[[], Outputs] | None = None,
) -> Verification:
    """Judge runs of the fused model. There is a verdict only if one of the outputs `affected` by fusing has numbers.

    `run_again` runs the original once more: an output that does not even equal itself is random. `run_nudged` runs
    the fused model with a nudge, which shows whether the model amplifies rounding, as one that quantises does.
    """
    unchecked = {name: reason for name, value in expected.items() if (reason := _lacks_numbers(value))}
    errors = {
        name: max(_error(value, run[name]) for run in runs) for name, value in expected.items() if name not in unchecked
    }
    if run_again and (failed := [name for name, error in errors.items() if error > tolerance]):
        again = run_again()
        for name in failed:
            if _error(expected[name], again[name]) > tolerance:
                unchecked[name] = "is random: two runs of the original differ"
                del errors[name]
    if run_nudged and (failed := [name for name, error in errors.items() if error > tolerance]):
        nudged = run_nudged()
        for name in failed:
            if _is_rounding(expected[name], runs[0][name], nudged[name], errors[name]):
                by = f"by {errors[name]:.1e} of its largest value" if errors[name] < np.inf else "in some integers"
                unchecked[name] = f"differs {by}, but the model turns a mere rounding into about as much"
                del errors[name]
    verification = Verification(errors, tolerance, unchecked)
    if verification.passed and not errors.keys() & set(affected or errors):
        reasons = [f"output {name} {why}" for name, why in unchecked.items() if not affected or name in affected]
        raise CannotVerifyError("; ".join(reasons[:3]) or "the model has no output")
    return verification


def _is_rounding(expected: Any, actual: Any, nudged: Any, error: float) -> bool:
    arrays = [list(_arrays(each)) for each in (expected, actual, nudged)]
    if len({tuple((array.shape, array.dtype) for array in each) for each in arrays}) > 1:
        return False
    if error < np.inf:
        return error <= _NUDGES * _error(actual, nudged) < np.inf
    if not all(map(_is_exact, arrays[0])):
        return False
    wrong, flipped = (
        sum(np.count_nonzero(a != b) for a, b in zip(arrays[1], each, strict=True)) for each in arrays[::2]
    )
    return bool(wrong <= _NUDGES * flipped)


def _arrays(value: Any) -> Iterator[np.ndarray]:
    if isinstance(value, list):
        for item in value:
            yield from _arrays(item)
    elif isinstance(value, dict):
        yield np.array(list(value.values()))
    elif value is not None:
        yield np.asarray(value)


def _is_exact(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuOSU"


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype("complex128" if array.dtype.kind == "c" else "float64")


def _lacks_numbers(value: Any) -> str | None:
    arrays = [array for array in _arrays(value) if array.size]
    if not arrays:
        return "is no tensor" if value is None else "is empty"
    if not any(_is_exact(array) or np.isfinite(_widened(array)).any() for array in arrays):
        return "is all NaN or infinite in the original, on these inputs; give others with --inputs"
    return None


def _error(expected: Any, actual: Any) -> float:
    wanted, found = list(_arrays(expected)), list(_arrays(actual))
    return max(map(_array_error, wanted, found), default=0) if len(wanted) == len(found) else np.inf


def _array_error(expected: np.ndarray, actual: np.ndarray) -> float:
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return np.inf
    if _is_exact(expected):
        return 0.0 if np.array_equal(expected, actual) else np.inf
    expected, actual = _widened(expected), _widened(actual)
    finite = np.isfinite(expected)
    if not np.isfinite(actual[finite]).all() or not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
        return np.inf
    difference = np.abs(expected[finite] - actual[finite]).max(initial=0)
    is_masked = (expected.real <= _MASKED) & (expected == actual)  # beside those, any error would look small
    return float(difference / (np.abs(expected[finite & ~is_masked]).max(initial=0) or 1))
