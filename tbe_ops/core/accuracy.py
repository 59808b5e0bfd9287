"""The accuracy rule, shared by the tests and `tbe-ops check`.

An element's relative error is |actual − expected| / max(|expected|, floor), against a float64 reference. As in Huawei's
standard for community operators, the mean must be below the dtype's threshold and the maximum below ten times that.
The floor takes over near zero, where cancellation leaves a correct kernel with few good digits.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

THRESHOLD = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-13}
_MAX_OVER_MEAN = 10

# Huawei's bounds for cancellation, here as fractions of the output's RMS.
_FLOOR = {"float16": 2.0**-5, "bfloat16": 2.0**-3, "float32": 2.0**-8}

# Huawei's float32 threshold would admit the wrong GELU form. This bounds |error| / max(|expected|, RMS) as well.
_FLOAT32_LIMIT = 1e-5


@dataclass(frozen=True)
class Accuracy:
    mean_relative: float
    max_relative: float
    max_absolute: float
    mean_limit: float
    max_limit: float
    faults: tuple[str, ...]  # each part of the rule that was broken, in words


def measure(actual: np.ndarray, expected: np.ndarray, *, product_dtype: DTypeLike | None = None) -> Accuracy:
    """Judge a result, in the dtype it was returned in, against its float64 reference.

    `product_dtype` marks a matrix product and names the dtype of its factors. The coarser of that and the result's
    dtype sets the threshold, and the floor is the whole RMS: one rounded term moves a small sum as far as a large one.
    """
    dtypes = [actual.dtype.name] if product_dtype is None else [actual.dtype.name, np.dtype(product_dtype).name]
    dtype = max(dtypes, key=THRESHOLD.__getitem__)
    mean_limit, max_limit = THRESHOLD[dtype], _MAX_OVER_MEAN * THRESHOLD[dtype]
    if actual.shape != expected.shape:
        return Accuracy(np.inf, np.inf, np.inf, mean_limit, max_limit, (f"shape {actual.shape}, not {expected.shape}",))
    if not actual.size:
        return Accuracy(0.0, 0.0, 0.0, mean_limit, max_limit, ())

    error = _absolute_error(actual, expected)
    magnitude = np.where(np.isfinite(expected), np.abs(expected), 0.0)
    rms = float(np.sqrt(np.mean(np.square(magnitude))))
    # Subnormal numbers are evenly spaced, so no result can be relatively accurate among them.
    magnitude = np.maximum(magnitude, float(ml_dtypes.finfo(actual.dtype).smallest_normal))
    relative = error / np.maximum(magnitude, rms * (_FLOOR[dtype] if product_dtype is None else 1.0))

    parts = [("mean relative error", relative.mean(), mean_limit), ("max relative error", relative.max(), max_limit)]
    if dtype == "float32":
        parts.append(("error at the output's scale", (error / np.maximum(magnitude, rms)).max(), _FLOAT32_LIMIT))
    faults = [f"{name} {value:.2e} is not below {limit:.2e}" for name, value, limit in parts if not value < limit]
    if misplaced := np.count_nonzero(np.isinf(error)):
        faults = [f"NaN or infinity differs from the reference in {misplaced} of {error.size} elements"]
    return Accuracy(
        float(relative.mean()), float(relative.max()), float(error.max()), mean_limit, max_limit, tuple(faults)
    )


def _absolute_error(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Zero for a NaN or an infinity that the rounded reference has too, and infinite for any other."""
    with np.errstate(over="ignore", invalid="ignore"):
        wide, rounded = actual.astype(np.float64), expected.astype(actual.dtype).astype(np.float64)
        error = np.abs(wide - expected)
    agreed = (np.isnan(wide) & np.isnan(rounded)) | (np.isinf(wide) & (wide == rounded))
    return np.where(agreed, 0.0, np.where(np.isnan(error), np.inf, error))
