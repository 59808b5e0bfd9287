"""FusedGeluMatMul: y = GELU(x) · w + bias, in one kernel.

The compute defines the operator. CANN cannot schedule arithmetic in front of a product, so the kernel is in TIK.
"""

from __future__ import annotations

from tbe import dsl, tvm
from tbe.common import platform

from .common.checks import TensorInfo, check_tik_chip, is_dynamic
from .common.entry import compute, entry, support_check
from .common.errors import require
from .common.shapes import UNKNOWN
from .declarations.products import GELU_MATMUL
from .products.compute import product, rounded
from .products.gelu import GELU_FORMS, activate
from .products.kernel import build_kernel
from .products.tiling import Problem, choose_tiles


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
    problem = _problem(x, w, bias, y, approximate, transpose_w, out_dtype)
    build_kernel(problem, choose_tiles(problem), kernel_name)


def _problem(
    x: TensorInfo,
    w: TensorInfo,
    bias: TensorInfo | None,
    y: TensorInfo,
    approximate: str,
    transpose_w: bool,
    out_dtype: str,
) -> Problem:
    check_tik_chip()
    require(approximate != "sigmoid", "the chip's kernel has no QuickGELU (approximate='sigmoid')")
    x_shape, w_shape = list(x["shape"]), list(w["ori_shape"])
    require(min(w_shape) > 0, f"w has shape {w_shape}, but must be a known, non-empty matrix")
    depth, columns = w_shape[::-1] if transpose_w else w_shape
    # CANN passes a flowtable whenever anything is unknown, even if w tells it.
    rows = [UNKNOWN] * len(x_shape[:-1]) if is_dynamic(x, bias, y) else x_shape[:-1]
    require(rows or not is_dynamic(x, bias, y), "a 1-D x must have a known shape")
    return Problem(
        soc=platform.get_soc_spec("FULL_SOC_VERSION"),
        x_shape=(*rows, depth),
        columns=columns,
        is_fractal=w["format"] == "FRACTAL_NZ",
        transpose_w=transpose_w,
        approximate=approximate,
        bias_dtype=None if bias is None else bias["dtype"],
        out_dtype=y["dtype"],
    )


check_supported = support_check(GELU_MATMUL, _problem)
