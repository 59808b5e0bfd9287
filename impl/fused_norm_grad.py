"""FusedNormGrad: the backward pass of LayerNorm and RMSNorm, with dx, dgamma and dbeta in one pass over the rows.

The compute defines the operator. CANN cannot schedule sums both along rows and across them, so the kernel is in TIK.
"""

from __future__ import annotations

from .common.checks import TensorInfo, declared_sizes
from .common.entry import compute, entry, support_check
from .common.errors import require
from .declarations.norms import NORM_GRAD
from .norms.compute import Tensor, norm_gradients
from .norms.gradient_kernel import Problem, build_kernel, choose_tiles


@compute(NORM_GRAD)
def fused_norm_grad_compute(
    dy: Tensor,
    x: Tensor,
    gamma: Tensor,
    dsum: Tensor | None,
    dx: TensorInfo,
    dgamma: TensorInfo,
    dbeta: TensorInfo,
    epsilon: float,
    centre: bool,
    with_dgamma: bool,
    with_dbeta: bool,
    parts: int,
    kernel_name: str,
) -> list[Tensor]:
    """The operator's definition, for x of shape [rows, W]."""
    return norm_gradients(dy, x, gamma, dsum, epsilon, centre, (with_dgamma, with_dbeta), parts)


@entry(NORM_GRAD)
def fused_norm_grad(
    dy: TensorInfo,
    x: TensorInfo,
    gamma: TensorInfo,
    dsum: TensorInfo | None,
    dx: TensorInfo,
    dgamma: TensorInfo,
    dbeta: TensorInfo,
    epsilon: float,
    centre: bool,
    with_dgamma: bool,
    with_dbeta: bool,
    parts: int,
    kernel_name: str,
) -> None:
    """Build the kernel. Any size but W may be unknown."""
    problem = problem_of(dy, x, gamma, dsum, dx, dgamma, dbeta, epsilon, centre, with_dgamma, with_dbeta, parts)
    build_kernel(problem, choose_tiles(problem), kernel_name)


def problem_of(
    dy: TensorInfo,
    x: TensorInfo,
    gamma: TensorInfo,
    dsum: TensorInfo | None,
    dx: TensorInfo,
    dgamma: TensorInfo,
    dbeta: TensorInfo,
    epsilon: float,
    centre: bool,
    with_dgamma: bool,
    with_dbeta: bool,
    parts: int,
) -> Problem:
    attributes = {"with_dgamma": with_dgamma, "with_dbeta": with_dbeta, "parts": parts}
    (width,) = declared_sizes(NORM_GRAD, {"dy": dy, "x": x, "gamma": gamma}, attributes).shape("gamma")
    shape = (*dy["shape"][:-1], width)
    return Problem(shape, x["dtype"], gamma["dtype"], bool(dsum), epsilon, centre, with_dgamma, with_dbeta, parts)


def _check(dy: TensorInfo, *others: object) -> None:
    require(dy["shape"][-1] != 0, f"dy {list(dy['shape'])} has empty rows")


check_supported = support_check(NORM_GRAD, _check)
