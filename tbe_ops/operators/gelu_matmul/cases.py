"""Seeded calls of GELU and its product."""

from collections.abc import Iterator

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


def gelu_matmul_cases() -> Iterator[Case]:
    for dtype in DTYPES:
        yield product_case((67, 531, 131), dtype)
    yield product_case((1, 4096, 257), "float16")
    yield product_case((67, 531, 131), "float32", "none", transpose_w=True)
    yield product_case((35, 72, 40), "float16", "none", "FRACTAL_NZ", out_dtype="float32")
