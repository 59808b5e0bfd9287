"""Seeded calls of the activations and their products."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tbe_ops.core.cases import DTYPES, Case, normal, stored


def product_case(
    shape: tuple[int, ...],
    dtype: str,
    approximate: str = "tanh",
    w_format: str = "ND",
    *,
    transpose_w: bool = False,
    out_dtype: str | None = None,
    seed: int = 0,
) -> Case:
    """Random values for `shape`, [..., K, N], scaled so that results are of order 1. Padding holds NaN."""
    rng = np.random.default_rng(seed)
    k, n = shape[-2:]
    w = normal(rng, (n, k) if transpose_w else (k, n), dtype, deviation=max(k, 1) ** -0.5)
    label = f"{dtype} {'×'.join(map(str, shape))}, {'erf' if approximate == 'none' else approximate}, w {w_format}"
    return Case(
        label + (" transposed" if transpose_w else "") + (f", to {out_dtype}" if out_dtype else ""),
        {
            "x": normal(rng, shape[:-1], dtype, deviation=2.0),
            "w": stored(w, w_format),
            "bias": normal(rng, (n,), dtype),
            "approximate": approximate,
            "transpose_w": transpose_w,
            "out_dtype": out_dtype,
        },
    )


def gated_product_case(
    shape: tuple[int, ...], dtype: str, activation: str = "silu", w_format: str = "ND", *, seed: int = 0, **options: Any
) -> Case:
    """`product_case`, with its x as the gate."""
    case = product_case(shape, dtype, activation, w_format, seed=seed, **options)
    arguments = dict(case.arguments)
    gate, activation = arguments.pop("x"), arguments.pop("approximate")
    up = normal(np.random.default_rng([seed, 1]), gate.shape, dtype)
    return Case(case.label, {"gate": gate, "up": up, **arguments, "activation": activation})


def gated_case(shape: tuple[int, ...], dtype: str, activation: str = "silu", *, deviation: float = 2.0) -> Case:
    rng = np.random.default_rng(0)
    gate, up = normal(rng, shape, dtype, deviation=deviation), normal(rng, shape, dtype)
    label = f"{dtype} {'×'.join(map(str, shape))}, {activation}"
    return Case(label, {"gate": gate, "up": up, "activation": activation})


def gelu_matmul_cases() -> Iterator[Case]:
    for dtype in DTYPES:
        yield product_case((67, 531, 131), dtype)
    yield product_case((1, 4096, 257), "float16")
    yield product_case((67, 531, 131), "float32", "none", transpose_w=True)
    yield product_case((35, 72, 40), "float16", "none", "FRACTAL_NZ", out_dtype="float32")
    yield product_case((35, 72, 40), "float32", "sigmoid")


def gated_matmul_cases() -> Iterator[Case]:
    for dtype in DTYPES:
        yield gated_product_case((67, 531, 131), dtype)
    yield gated_product_case((1, 6200, 40), "float16", "gelu_tanh", transpose_w=True)  # three segments of K
    yield gated_product_case((6200, 20, 16), "float16")  # three panels on a core, so a ring's slot is used again
    yield gated_product_case((35, 72, 40), "float16", "gelu", "FRACTAL_NZ", out_dtype="float32")


def gated_activation_cases() -> Iterator[Case]:
    for dtype in DTYPES:
        yield gated_case((3, 23, 531), dtype)
    yield gated_case((67, 131), "float32", "gelu")
    yield gated_case((4099,), "float16", "gelu_tanh", deviation=30.0)  # far into both tails


def activation_grad_case(
    shape: tuple[int, ...], dtype: str, activation: str, *, gated: bool, with_y: bool, deviation: float = 2.0
) -> Case:
    rng = np.random.default_rng(0)
    arguments = {"dy": normal(rng, shape, dtype), "x": normal(rng, shape, dtype, deviation=deviation)}
    if gated:
        arguments["up"] = normal(rng, shape, dtype)
    label = f"{dtype} {'×'.join(map(str, shape))}, {activation}{', gated' * gated}{', with y' * with_y}"
    return Case(label, arguments | {"activation": activation, "with_y": with_y})


def activation_grad_cases() -> Iterator[Case]:
    yield activation_grad_case((4099,), "float16", "gelu_tanh", gated=True, with_y=True, deviation=30.0)
    yield activation_grad_case((3, 7, 131), "bfloat16", "silu", gated=True, with_y=False)
    yield activation_grad_case((19, 131), "float32", "gelu", gated=False, with_y=True)
