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
