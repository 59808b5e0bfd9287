"""FusedRmsNorm: RMSNorm over any logical axes, in any format, with float32 statistics."""

from __future__ import annotations

from typing import Sequence

from .common.checks import TensorInfo
from .common.entry import compute, entry
from .declarations.norms import RMS_NORM
from .norms.build import build_norm
from .norms.compute import Tensor, norm
from .norms.placement import placement_of
from .norms.support import format_selector, norm_support_check


@compute(RMS_NORM)
def fused_rms_norm_compute(
    x: Tensor, gamma: Tensor | None, y: TensorInfo, axes: Sequence[int], epsilon: float, kernel_name: str
) -> Tensor:
    return norm(x, gamma, None, placement_of(y, axes), epsilon, centre=False)


@entry(RMS_NORM)
def fused_rms_norm(
    x: TensorInfo, gamma: TensorInfo | None, y: TensorInfo, axes: Sequence[int], epsilon: float, kernel_name: str
) -> None:
    build_norm(RMS_NORM, fused_rms_norm_compute, [x, gamma, y], axes, epsilon, kernel_name)


check_supported = norm_support_check(RMS_NORM)
op_select_format = format_selector(RMS_NORM)
