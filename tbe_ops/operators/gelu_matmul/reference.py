import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from tbe_ops.core.cases import DTYPES, Case, normal, stored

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
    bias: np.ndarray | None = None,
    *,
    approximate: str = "tanh",
    transpose_w: bool = False,
    out_dtype: DTypeLike | None = None,
) -> np.ndarray:
    """Rounding GELU to x's dtype is part of the operator. The result stays in float64, whatever `out_dtype` is."""
    activation = gelu(x, approximate).astype(x.dtype).astype(np.float64)
    y = activation @ (w.T if transpose_w else w).astype(np.float64)
    return y if bias is None else y + bias.astype(np.float64)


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


def cases() -> Iterator[Case]:
    for dtype in DTYPES:
        yield product_case((67, 531, 131), dtype)
    yield product_case((1, 4096, 257), "float16")
    yield product_case((67, 531, 131), "float32", "none", transpose_w=True)
    yield product_case((35, 72, 40), "float16", "none", "FRACTAL_NZ", out_dtype="float32")
