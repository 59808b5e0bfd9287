"""FusedGatedMatMul: y = (activation(gate) · up) · w + bias, in one kernel."""

from __future__ import annotations

from tbe import tvm

from .common.checks import TensorInfo
from .common.entry import compute, entry, support_check
from .declarations.products import GATED_MATMUL
from .products.build import build, problem_of
from .products.compute import gated, product
from .products.tiling import Problem


@compute(GATED_MATMUL)
def fused_gated_matmul_compute(
    gate: tvm.Tensor,
    up: tvm.Tensor,
    w: tvm.Tensor,
    bias: tvm.Tensor | None,
    y: TensorInfo,
    activation: str,
    transpose_w: bool,
    out_dtype: str,
    kernel_name: str,
) -> tvm.Tensor:
    """The operator's definition, for gate and up of shape [M, K]."""
    return product(gated(gate, up, activation), w, bias, y, transpose_w, out_dtype)


@entry(GATED_MATMUL)
def fused_gated_matmul(
    gate: TensorInfo,
    up: TensorInfo,
    w: TensorInfo,
    bias: TensorInfo | None,
    y: TensorInfo,
    activation: str,
    transpose_w: bool,
    out_dtype: str,
    kernel_name: str,
) -> None:
    """Build the kernel. gate and up are [..., K], and their leading sizes may be unknown. w is as for GELU+MatMul."""
    build(_problem(gate, up, w, bias, y, activation, transpose_w, out_dtype), kernel_name)


def _problem(
    gate: TensorInfo,
    up: TensorInfo,
    w: TensorInfo,
    bias: TensorInfo | None,
    y: TensorInfo,
    activation: str,
    transpose_w: bool,
    out_dtype: str,
) -> Problem:
    return problem_of([gate, up], w, bias, y, activation, transpose_w)


check_supported = support_check(GATED_MATMUL, _problem)
