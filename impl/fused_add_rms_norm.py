"""FusedAddRmsNorm: a residual addition and the RMSNorm after it, in one kernel."""

from __future__ import annotations

from typing import Sequence

from .common.checks import TensorInfo
from .common.entry import compute, entry
from .declarations.norms import ADD_RMS_NORM
from .norms.build import build_norm
from .norms.compute import Tensor, add_norm
from .norms.placement import placement_of
from .norms.support import format_selector, norm_support_check


@compute(ADD_RMS_NORM)
def fused_add_rms_norm_compute(
    x: Tensor,
    residual: Tensor,
    gamma: Tensor | None,
    y: TensorInfo,
    sum: TensorInfo,
    axes: Sequence[int],
    epsilon: float,
    kernel_name: str,
) -> list[Tensor]:
    return add_norm(x, residual, gamma, None, placement_of(y, axes), epsilon, centre=False)


@entry(ADD_RMS_NORM)
def fused_add_rms_norm(
    x: TensorInfo,
    residual: TensorInfo,
    gamma: TensorInfo | None,
    y: TensorInfo,
    sum: TensorInfo,
    axes: Sequence[int],
    epsilon: float,
    kernel_name: str,
) -> None:
    build_norm(ADD_RMS_NORM, fused_add_rms_norm_compute, [x, residual, gamma, y, sum], axes, epsilon, kernel_name)


check_supported = norm_support_check(ADD_RMS_NORM)
op_select_format = format_selector(ADD_RMS_NORM)
