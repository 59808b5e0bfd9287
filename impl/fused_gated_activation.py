"""FusedGatedActivation: y = activation(gate) · up. CANN schedules and tiles it."""

from __future__ import annotations

from tbe import dsl, tvm
from tbe.common.utils import shape_util

from .common.checks import TensorInfo
from .common.entry import compute, entry, support_check
from .declarations.products import GATED_ACTIVATION
from .products.compute import gated


@compute(GATED_ACTIVATION)
def fused_gated_activation_compute(
    gate: tvm.Tensor, up: tvm.Tensor, y: TensorInfo, activation: str, kernel_name: str
) -> tvm.Tensor:
    return gated(gate, up, activation)


@entry(GATED_ACTIVATION)
def fused_gated_activation(gate: TensorInfo, up: TensorInfo, y: TensorInfo, activation: str, kernel_name: str) -> None:
    """Build the kernel. Any size may be unknown."""
    schedules, tensor_lists = [], []
    for case in dsl.classify([gate, up], "elewise"):
        with dsl.compute():
            inputs = [
                tvm.placeholder(shape, dtype=gate["dtype"], name=name)
                for name, shape in zip(("gate", "up"), shape_util.variable_shape(case))
            ]
            result = fused_gated_activation_compute(*inputs, y, activation, kernel_name)
            tensor_lists.append([*inputs, result])
        with tvm.target.cce():
            schedules.append(dsl.auto_schedule(result))
    dsl.build(schedules, {"name": kernel_name, "tensor_list": tensor_lists})


check_supported = support_check(GATED_ACTIVATION)
