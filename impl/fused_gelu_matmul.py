"""FusedGeluMatMul: y = GELU(x) · w + bias, in one kernel.

The compute defines the operator. CANN cannot schedule arithmetic in front of a product, so the kernel is in TIK.
"""

from __future__ import annotations

from tbe import dsl, tvm

from .common.checks import TensorInfo
from .common.entry import compute, entry, support_check
from .declarations.products import GELU_MATMUL
from .products.build import build, problem_of
from .products.compute import product, rounded
from .products.gelu import GELU_FORMS, activate
from .products.tiling import Problem


@compute(GELU_MATMUL)
def fused_gelu_matmul_compute(
    x: tvm.Tensor,
    w: tvm.Tensor,
    bias: tvm.Tensor | None,
    y: TensorInfo,
    approximate: str,
    transpose_w: bool,
    out_dtype: str,
    kernel_name: str,
) -> tvm.Tensor:
    """The operator's definition, for x of shape [M, K]."""
    activated = rounded(activate(dsl.cast_to(x, "float32"), GELU_FORMS[approximate]), x.dtype)
    return product(activated, w, bias, y, transpose_w, out_dtype)


@entry(GELU_MATMUL)
def fused_gelu_matmul(
    x: TensorInfo,
    w: TensorInfo,
    bias: TensorInfo | None,
    y: TensorInfo,
    approximate: str,
    transpose_w: bool,
    out_dtype: str,
    kernel_name: str,
) -> None:
    """Build the kernel. x is [..., K], and its leading sizes may be unknown. w is [K, N], or [N, K] if transposed."""
    build(_problem(x, w, bias, y, approximate, transpose_w, out_dtype), kernel_name)


def _problem(
    x: TensorInfo,
    w: TensorInfo,
    bias: TensorInfo | None,
    y: TensorInfo,
    approximate: str,
    transpose_w: bool,
    out_dtype: str,
) -> Problem:
    return problem_of([x], w, bias, y, GELU_FORMS[approximate], transpose_w)


check_supported = support_check(GELU_MATMUL, _problem)
