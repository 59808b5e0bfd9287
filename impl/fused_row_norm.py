"""FusedRowNorm: a chip's form of FusedLayerNorm and FusedRmsNorm, for any number of rows along the last axis."""

from __future__ import annotations

from typing import Sequence

from .common.checks import TensorInfo
from .common.entry import compute, entry
from .declarations.norms import ROW_NORM
from .norms.compute import Tensor, norm
from .norms.placement import placement_of
from .norms.rows import build_rows, rows_support_check


@compute(ROW_NORM)
def fused_row_norm_compute(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    y: TensorInfo,
    axes: Sequence[int],
    epsilon: float,
    centre: bool,
    kernel_name: str,
) -> Tensor:
    return norm(x, gamma, beta, placement_of(y, axes), epsilon, centre)


@entry(ROW_NORM)
def fused_row_norm(
    x: TensorInfo,
    gamma: TensorInfo | None,
    beta: TensorInfo | None,
    y: TensorInfo,
    axes: Sequence[int],
    epsilon: float,
    centre: bool,
    kernel_name: str,
) -> None:
    build_rows(ROW_NORM, [x, gamma, beta, y], axes, epsilon, centre, kernel_name)


check_supported = rows_support_check(ROW_NORM)
