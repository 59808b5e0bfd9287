"""The activations and their products in float64."""

from __future__ import annotations

import math

import numpy as np

PRODUCTS = ("gelu_matmul", "gated_matmul")


def gelu(x: np.ndarray, approximate: str) -> np.ndarray:
    return activate(x, {"none": "gelu", "tanh": "gelu_tanh", "sigmoid": "gelu_sigmoid"}[approximate])


def activate(x: np.ndarray, activation: str) -> np.ndarray:
    """Written with erfc and a sigmoid, as 1 + erf and 1 + tanh cancel in the negative tail even in float64."""
    x = np.maximum(x.astype(np.float64), -1e4)  # so that −∞ gives the limit, 0
    if activation == "gelu":
        return 0.5 * x * np.vectorize(math.erfc, otypes=[np.float64])(-x / math.sqrt(2))
    with np.errstate(over="ignore"):
        if activation == "gelu_tanh":
            return x / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        return x / (1 + np.exp(-{"silu": 1.0, "gelu_sigmoid": 1.702}[activation] * x))


def slope(x: np.ndarray, activation: str) -> np.ndarray:
    """The derivative of `activate`."""
    x = np.clip(x.astype(np.float64), -1e4, 1e4)  # so that an infinity gives the limit
    if activation == "gelu":
        share = 0.5 * np.vectorize(math.erfc, otypes=[np.float64])(-x / math.sqrt(2))
        return share + x * np.exp(-0.5 * x**2) / math.sqrt(2 * math.pi)
    linear = {"silu": 1.0, "gelu_sigmoid": 1.702, "gelu_tanh": 2 * math.sqrt(2 / math.pi)}[activation]
    cubic = 0.044715 * linear if activation == "gelu_tanh" else 0.0
    with np.errstate(over="ignore"):
        share, rest = (1 / (1 + np.exp(sign * (linear * x + cubic * x**3))) for sign in (-1, 1))
    return share + x * share * rest * (linear + 3 * cubic * x**2)


def activation_grad(
    dy: np.ndarray, x: np.ndarray, up: np.ndarray | None, *, activation: str, with_y: bool
) -> tuple[np.ndarray, ...]:
    upstream, activated = dy.astype(np.float64), activate(x, activation)
    factor = 1.0 if up is None else up.astype(np.float64)
    dx, dup = upstream * slope(x, activation) * factor, np.zeros(1) if up is None else upstream * activated
    return tuple(map(np.asarray, (dx, dup, activated * factor if with_y else np.zeros(1))))


def gated_activation(gate: np.ndarray, up: np.ndarray, *, activation: str) -> np.ndarray:
    return np.asarray(activate(gate, activation) * up.astype(np.float64))


def gelu_matmul(
    x: np.ndarray,
    w: np.ndarray,
    bias: np.ndarray | None,
    *,
    approximate: str,
    transpose_w: bool,
    out_dtype: object,
) -> np.ndarray:
    return _product(gelu(x, approximate).astype(x.dtype), w, bias, transpose_w)


def gated_matmul(
    gate: np.ndarray,
    up: np.ndarray,
    w: np.ndarray,
    bias: np.ndarray | None,
    *,
    activation: str,
    transpose_w: bool,
    out_dtype: object,
) -> np.ndarray:
    return _product(gated_activation(gate, up, activation=activation).astype(gate.dtype), w, bias, transpose_w)


def _product(left: np.ndarray, w: np.ndarray, bias: np.ndarray | None, transpose_w: bool) -> np.ndarray:
    """Rounding the left factor is part of the operator. The result stays in float64, whatever `out_dtype` is."""
    y = left.astype(np.float64) @ (w.T if transpose_w else w).astype(np.float64)
    return y if bias is None else y + bias.astype(np.float64)
