"""From CANN's arguments to the product's kernel."""

from __future__ import annotations

from typing import Sequence

from ..common.checks import TensorInfo, check_tik_chip, is_dynamic
from ..common.errors import require
from ..common.shapes import UNKNOWN
from .kernel import build_kernel
from .tiling import Problem, choose_tiles, vector_core_count


def problem_of(
    inputs: Sequence[TensorInfo],
    w: TensorInfo,
    bias: TensorInfo | None,
    y: TensorInfo,
    activation: str,
    transpose_w: bool,
) -> Problem:
    """`inputs` are x, or gate and up."""
    check_tik_chip()
    x_shape, w_shape = list(inputs[0]["shape"]), list(w["ori_shape"])
    require(min(w_shape) > 0, f"w has shape {w_shape}, but must be a known, non-empty matrix")
    depth, columns = w_shape[::-1] if transpose_w else w_shape
    # CANN passes a flowtable whenever anything is unknown, even if w tells it.
    has_flowtable, is_gated = is_dynamic(*inputs, bias, y), len(inputs) > 1
    rows = [UNKNOWN] * len(x_shape[:-1]) if has_flowtable else x_shape[:-1]
    require(rows or not has_flowtable, f"a 1-D {'gate' if is_gated else 'x'} must have a known shape")
    return Problem(
        x_shape=(*rows, depth),
        columns=columns,
        is_fractal=w["format"] == "FRACTAL_NZ",
        transpose_w=transpose_w,
        activation=activation,
        is_gated=is_gated,
        bias_dtype=None if bias is None else bias["dtype"],
        out_dtype=y["dtype"],
        vector_cores=vector_core_count(),
    )


def build(problem: Problem, kernel_name: str) -> None:
    build_kernel(problem, choose_tiles(problem), kernel_name)
