"""FusedAddRowNorm: a chip's form of FusedAddLayerNorm and FusedAddRmsNorm, for any number of last-axis rows."""

from __future__ import annotations

from typing import Sequence

from .common.checks import TensorInfo
from .common.entry import compute, entry
from .declarations.norms import ADD_ROW_NORM
from .norms.compute import Tensor, add_norm
from .norms.placement import placement_of
from .norms.rows import build_rows, rows_support_check


@compute(ADD_ROW_NORM)
def fused_add_row_norm_compute(
    x: Tensor,
    residual: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    y: TensorInfo,
    sum: TensorInfo,
    axes: Sequence[int],
    epsilon: float,
    centre: bool,
    kernel_name: str,
) -> list[Tensor]:
    return add_norm(x, residual, gamma, beta, placement_of(y, axes), epsilon, centre)


@entry(ADD_ROW_NORM)
def fused_add_row_norm(
    x: TensorInfo,
    residual: TensorInfo,
    gamma: TensorInfo | None,
    beta: TensorInfo | None,
    y: TensorInfo,
    sum: TensorInfo,
    axes: Sequence[int],
    epsilon: float,
    centre: bool,
    kernel_name: str,
) -> None:
    build_rows(ADD_ROW_NORM, [x, residual, gamma, beta, y, sum], axes, epsilon, centre, kernel_name)


check_supported = rows_support_check(ADD_ROW_NORM)
