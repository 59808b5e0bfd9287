"""GELU and its product in float64."""

from __future__ import annotations

import math

import numpy as np

IS_PRODUCT = True


def gelu(x: np.ndarray, approximate: str) -> np.ndarray:
    """Written with erfc and a sigmoid, as 1 + erf and 1 + tanh cancel in the negative tail even in float64."""
    x = x.astype(np.float64)
    if approximate == "none":
        return 0.5 * x * np.vectorize(math.erfc, otypes=[np.float64])(-x / math.sqrt(2))
    with np.errstate(over="ignore"):
        return x / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def gelu_matmul(
    x: np.ndarray,
    w: np.ndarray,
    bias: np.ndarray | None,
    *,
    approximate: str,
    transpose_w: bool,
    out_dtype: object,
) -> np.ndarray:
    """Rounding GELU to x's dtype is part of the operator. The result stays in float64, whatever `out_dtype` is."""
    activation = gelu(x, approximate).astype(x.dtype).astype(np.float64)
    y = activation @ (w.T if transpose_w else w).astype(np.float64)
    return y if bias is None else y + bias.astype(np.float64)
