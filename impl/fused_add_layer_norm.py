"""FusedAddLayerNorm: a residual addition and the LayerNorm after it, in one kernel.

    sum = x + residual
    y = (sum - mean) / sqrt(variance + epsilon) * gamma + beta

y comes from the float32 sum, before that is rounded for output.
"""

from __future__ import annotations

from typing import Sequence

from tbe.common.register import register_op_compute, register_operator
from tbe.common.utils import para_check

from .common.checks import TensorInfo, verdict
from .norms.build import build_norm
from .norms.compute import Tensor, add_layer_norm
from .norms.layout import layout_of
from .norms.support import Operands, checked_x, format_table

EPSILON = 1e-5


# CANN's fusion with neighbours would classify the norm again, without mapping logical axes to storage.
@register_op_compute("FusedAddLayerNorm", op_mode="dynamic", support_fusion=False)
def fused_add_layer_norm_compute(
    x: Tensor,
    residual: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    y: TensorInfo,
    sum_out: TensorInfo,
    axes: Sequence[int] = (-1,),
    epsilon: float = EPSILON,
    kernel_name: str = "fused_add_layer_norm",
) -> list[Tensor]:
    """The graph. Tensors have their storage shapes, with gamma and beta 1 on the axes that are not normalised."""
    return add_layer_norm(x, residual, gamma, beta, layout_of(y, axes), epsilon)


@register_operator("FusedAddLayerNorm")
@para_check.check_op_params(
    para_check.REQUIRED_INPUT,
    para_check.REQUIRED_INPUT,
    para_check.OPTION_INPUT,
    para_check.OPTION_INPUT,
    para_check.REQUIRED_OUTPUT,
    para_check.REQUIRED_OUTPUT,
    para_check.OPTION_ATTR_LIST_INT,
    para_check.OPTION_ATTR_FLOAT,
    para_check.KERNEL_NAME,
)
def fused_add_layer_norm(
    x: TensorInfo,
    residual: TensorInfo,
    gamma: TensorInfo | None,
    beta: TensorInfo | None,
    y: TensorInfo,
    sum_out: TensorInfo,
    axes: Sequence[int] = (-1,),
    epsilon: float = EPSILON,
    kernel_name: str = "fused_add_layer_norm",
) -> None:
    """Build the kernel. `axes` index x's logical shape, whatever its format; gamma and beta have those axes' shape."""
    build_norm(
        fused_add_layer_norm_compute, _operands(x, residual, gamma, beta, y, sum_out), axes, epsilon, kernel_name
    )


def check_supported(
    x: TensorInfo,
    residual: TensorInfo,
    gamma: TensorInfo | None,
    beta: TensorInfo | None,
    y: TensorInfo,
    sum_out: TensorInfo,
    axes: Sequence[int] = (-1,),
    epsilon: float = EPSILON,
    kernel_name: str = "fused_add_layer_norm",
) -> tuple[bool, str]:
    """Whether the kernel can be built for these arguments and, if not, why."""
    return verdict(checked_x, _operands(x, residual, gamma, beta, y, sum_out), axes, epsilon)


def op_select_format(
    x: TensorInfo,
    residual: TensorInfo,
    gamma: TensorInfo | None,
    beta: TensorInfo | None,
    y: TensorInfo,
    sum_out: TensorInfo,
    axes: Sequence[int] = (-1,),
    epsilon: float = EPSILON,
    kernel_name: str = "fused_add_layer_norm",
) -> str:
    """The dtypes and formats that CANN may choose from for these shapes, as JSON."""
    return format_table(_operands(x, residual, gamma, beta, y, sum_out), axes)


def _operands(
    x: TensorInfo,
    residual: TensorInfo,
    gamma: TensorInfo | None,
    beta: TensorInfo | None,
    y: TensorInfo,
    sum_out: TensorInfo,
) -> Operands:
    return Operands(
        inputs={"x": x, "residual": residual},
        parameters={"gamma": gamma, "beta": beta},
        outputs={"y": y, "sum": sum_out},
    )
