"""FusedLayerNorm: LayerNorm over any logical axes, in any format, with float32 statistics."""

from __future__ import annotations

from typing import Sequence

from .common.checks import TensorInfo
from .common.entry import compute, entry
from .declarations.norms import LAYER_NORM
from .norms.build import build_norm
from .norms.compute import Tensor, norm
from .norms.placement import placement_of
from .norms.support import format_selector, norm_support_check


@compute(LAYER_NORM)
def fused_layer_norm_compute(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    y: TensorInfo,
    axes: Sequence[int],
    epsilon: float,
    kernel_name: str,
) -> Tensor:
    return norm(x, gamma, beta, placement_of(y, axes), epsilon, centre=True)


@entry(LAYER_NORM)
def fused_layer_norm(
    x: TensorInfo,
    gamma: TensorInfo | None,
    beta: TensorInfo | None,
    y: TensorInfo,
    axes: Sequence[int],
    epsilon: float,
    kernel_name: str,
) -> None:
    build_norm(LAYER_NORM, fused_layer_norm_compute, [x, gamma, beta, y], axes, epsilon, kernel_name)


check_supported = norm_support_check(LAYER_NORM)
op_select_format = format_selector(LAYER_NORM)
