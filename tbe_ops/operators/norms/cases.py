"""Seeded calls of the norms."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tbe_ops.core.cases import DTYPES, Case, normal, stored


def norm_case(
    inputs: Sequence[str],
    shape: tuple[int, ...],
    dtype: str,
    axis: int | tuple[int, ...] = -1,
    format: str = "ND",
    ori_format: str = "ND",
    *,
    weight_dtype: str | None = None,
    mean: float = 0.5,
    seed: int = 0,
) -> Case:
    """Random values for `inputs`, which are some of x, residual, gamma and beta. Padding holds NaN."""
    rng = np.random.default_rng(seed)
    weight_shape = tuple(shape[index] for index in sorted(normalize_axis_tuple(axis, len(shape))))
    arguments = {
        "x": stored(normal(rng, shape, dtype, mean, 2.0), format, ori_format),
        "residual": stored(normal(rng, shape, dtype), format, ori_format),
        "gamma": normal(rng, weight_shape, weight_dtype or dtype, 1.0, 0.5),
        "beta": normal(rng, weight_shape, weight_dtype or dtype),
    }
    storage = format if ori_format in ("ND", format) else f"{format} from {ori_format}"
    label = f"{dtype} {'×'.join(map(str, shape))} {storage}, axis {axis}, mean {mean:g}"
    return Case(label, {name: arguments[name] for name in inputs} | {"axis": axis})


def _shared_cases(*inputs: str) -> Iterator[Case]:
    for dtype in DTYPES:
        yield norm_case(inputs, (2, 33, 1000), dtype)
    # The squares overflow float16, and a mean rounded to float16 is off by up to 1/8.
    yield norm_case(inputs, (2, 5, 4096), "float16", mean=300)
    yield norm_case(inputs, (2, 19, 5, 7), "float16", 1, "NC1HWC0", "NCHW")
    yield norm_case(inputs, (2, 5, 7, 19), "float32", (1, 2, 3), "NC1HWC0", "NHWC")
    yield norm_case(inputs, (2, 21, 40), "float16", -1, "FRACTAL_NZ")


def layer_norm_cases() -> Iterator[Case]:
    inputs = "x", "gamma", "beta"
    yield from _shared_cases(*inputs)
    yield norm_case(inputs, (1, 3, 16384), "float32", mean=40000)  # a plain float32 sum misses this mean


def rms_norm_cases() -> Iterator[Case]:
    return _shared_cases("x", "gamma")


def add_layer_norm_cases() -> Iterator[Case]:
    return _shared_cases("x", "residual", "gamma", "beta")


def add_rms_norm_cases() -> Iterator[Case]:
    return _shared_cases("x", "residual", "gamma")


def _row_cases(*inputs: str) -> Iterator[Case]:
    """Rows that are short, long and ragged, narrower than a block, and longer than UB."""
    layer, rms = (*inputs, "gamma", "beta"), (*inputs, "gamma")
    for centre, case in (
        (True, norm_case(layer, (3, 50, 128), "float16", weight_dtype="float32", mean=300)),
        (False, norm_case(rms, (2, 9, 1001), "bfloat16")),
        (False, norm_case(inputs, (37, 5), "float16")),
        (True, norm_case(layer, (2, 16389), "float32", mean=40000 if len(inputs) == 1 else 0.5)),
    ):
        yield Case(f"{case.label}, {'centred' if centre else 'not centred'}", case.arguments | {"centre": centre})


def row_norm_cases() -> Iterator[Case]:
    return _row_cases("x")


def add_row_norm_cases() -> Iterator[Case]:
    return _row_cases("x", "residual")


def norm_grad_case(
    shape: tuple[int, ...],
    dtype: str,
    *,
    gamma_dtype: str | None = None,
    has_dsum: bool = False,
    mean: float = 0.5,
    **options: bool | int,
) -> Case:
    rng = np.random.default_rng(0)
    arguments = {
        "dy": normal(rng, shape, dtype, 0.25),
        "x": normal(rng, shape, dtype, mean, 2.0),
        "gamma": normal(rng, shape[-1:], gamma_dtype or dtype, 1.0, 0.5),
    }
    if has_dsum:
        arguments["dsum"] = normal(rng, shape, dtype)
    facts = [f"{dtype} {'×'.join(map(str, shape))}", f"mean {mean:g}", *["with dsum"] * has_dsum]
    return Case(", ".join([*facts, *(f"{name} {value}" for name, value in options.items())]), arguments | options)


def norm_grad_cases() -> Iterator[Case]:
    """Rows that are short and in parts, long and ragged, and longer than UB."""
    yield norm_grad_case((2, 19, 128), "float16", gamma_dtype="float32", has_dsum=True, parts=4)
    yield norm_grad_case((5, 1001), "bfloat16", centre=False, with_dbeta=False)
    yield norm_grad_case((2, 16384), "float32", mean=40000)
