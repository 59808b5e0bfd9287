"""The norms in float64."""

from __future__ import annotations

from typing import Any

import numpy as np


def layer_norm(x: np.ndarray, gamma: Any, beta: Any, *, axis: Any, epsilon: float) -> np.ndarray:
    return _normalise(x, gamma, beta, axis, epsilon, centre=True)


def rms_norm(x: np.ndarray, gamma: Any, *, axis: Any, epsilon: float) -> np.ndarray:
    return _normalise(x, gamma, None, axis, epsilon, centre=False)


def add_layer_norm(
    x: np.ndarray, residual: np.ndarray, gamma: Any, beta: Any, *, axis: Any, epsilon: float
) -> tuple[Any, Any]:
    total = x.astype(np.float64) + residual.astype(np.float64)
    return layer_norm(total, gamma, beta, axis=axis, epsilon=epsilon), total


def add_rms_norm(x: np.ndarray, residual: np.ndarray, gamma: Any, *, axis: Any, epsilon: float) -> tuple[Any, Any]:
    total = x.astype(np.float64) + residual.astype(np.float64)
    return rms_norm(total, gamma, axis=axis, epsilon=epsilon), total


def row_norm(x: np.ndarray, gamma: Any, beta: Any, *, axis: Any, epsilon: float, centre: bool) -> np.ndarray:
    return _normalise(x, gamma, beta, axis, epsilon, centre=centre)


def add_row_norm(
    x: np.ndarray, residual: np.ndarray, gamma: Any, beta: Any, *, axis: Any, epsilon: float, centre: bool
) -> tuple[Any, Any]:
    total = x.astype(np.float64) + residual.astype(np.float64)
    return _normalise(total, gamma, beta, axis, epsilon, centre=centre), total


def norm_grad(
    dy: np.ndarray,
    x: np.ndarray,
    gamma: np.ndarray,
    dsum: Any,
    *,
    epsilon: float,
    centre: bool,
    with_dgamma: bool,
    with_dbeta: bool,
    parts: int,
) -> tuple[Any, Any, Any]:
    rows, width = int(np.prod(x.shape[:-1])), x.shape[-1]
    values, upstream = (each.astype(np.float64).reshape(rows, width) for each in (x, dy))

    def mean(terms: np.ndarray) -> np.ndarray:
        return terms.sum(-1, keepdims=True) / max(width, 1)

    def sums(terms: np.ndarray, is_wanted: bool) -> np.ndarray:
        length = -(-rows // (16 * parts)) * 16
        runs = [terms[part * length : (part + 1) * length] for part in range(parts)]
        return np.stack([run.sum(0) for run in runs]) if is_wanted else np.zeros((1, 1))

    values = values - mean(values) if centre else values
    rms = np.sqrt(mean(np.square(values)) + epsilon)
    unit, g = values / rms, upstream * gamma.astype(np.float64)
    dx = ((g - unit * mean(g * unit) - (mean(g) if centre else 0)) / rms).reshape(x.shape)
    dx = dx if dsum is None else dx + dsum.astype(np.float64)
    return dx, sums(upstream * unit, with_dgamma), sums(upstream, with_dbeta)


def _normalise(x: np.ndarray, gamma: Any, beta: Any, axis: Any, epsilon: float, *, centre: bool) -> np.ndarray:
    y = x.astype(np.float64)
    if not y.size:
        return y
    axes = tuple(np.atleast_1d(axis) % y.ndim)
    if centre:
        y = y - y.mean(axes, keepdims=True)
    y = y / np.sqrt(np.square(y).mean(axes, keepdims=True) + epsilon)
    broadcast = [length if index in axes else 1 for index, length in enumerate(y.shape)]
    if gamma is not None:
        y = y * gamma.astype(np.float64).reshape(broadcast)
    if beta is not None:
        y = y + beta.astype(np.float64).reshape(broadcast)
    return y
