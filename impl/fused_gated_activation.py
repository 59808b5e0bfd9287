"""FusedGatedActivation: y = activation(gate) · up."""

from __future__ import annotations

from typing import Any

from tbe import tvm

from .common.checks import TensorInfo
from .common.entry import compute, entry, support_check
from .declarations.products import GATED_ACTIVATION
from .idioms.elementwise import Problem, build_elementwise
from .products.compute import gated
from .products.gelu import activate


@compute(GATED_ACTIVATION)
def fused_gated_activation_compute(
    gate: tvm.Tensor, up: tvm.Tensor, y: TensorInfo, activation: str, kernel_name: str
) -> tvm.Tensor:
    return gated(gate, up, activation)


@entry(GATED_ACTIVATION)
def fused_gated_activation(gate: TensorInfo, up: TensorInfo, y: TensorInfo, activation: str, kernel_name: str) -> None:
    """Build the kernel. Any size may be unknown."""
    build_elementwise(problem_of(gate, up, y, activation), kernel_name)


def problem_of(gate: TensorInfo, up: TensorInfo, y: TensorInfo, activation: str) -> Problem:
    def formula(calls: Any, gate: Any, up: Any) -> list[Any]:
        return [calls.vmul(activate(gate, activation, calls), up)]

    return Problem(f"{GATED_ACTIVATION.op_type} activation={activation}", formula, {"gate": gate, "up": up}, {"y": y})


check_supported = support_check(GATED_ACTIVATION)
