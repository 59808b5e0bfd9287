"""FusedActivationGrad: the backward pass of y = activation(x), or of y = activation(x) · up."""

from __future__ import annotations

import functools
from typing import Any

from tbe import dsl, tvm

from .common.checks import TensorInfo
from .common.entry import compute, entry, support_check
from .declarations.products import ACTIVATION_GRAD
from .idioms.elementwise import Problem, build_elementwise
from .products.compute import rounded
from .products.gelu import activate_with_slope


def _gradients(calls: Any, dy: Any, x: Any, up: Any, activation: str, with_y: bool) -> list[Any]:
    """dx, dup and y in float32, with None for one that is not computed."""
    activated, slope = activate_with_slope(x, activation, calls)
    dx = calls.vmul(dy, slope)
    if up is None:
        return [dx, None, activated if with_y else None]
    return [calls.vmul(dx, up), calls.vmul(dy, activated), calls.vmul(activated, up) if with_y else None]


@compute(ACTIVATION_GRAD)
def fused_activation_grad_compute(
    dy: tvm.Tensor,
    x: tvm.Tensor,
    up: tvm.Tensor | None,
    dx: TensorInfo,
    dup: TensorInfo,
    y: TensorInfo,
    activation: str,
    with_y: bool,
    kernel_name: str,
) -> list[tvm.Tensor]:
    upstream, values, factor = (None if tensor is None else dsl.cast_to(tensor, "float32") for tensor in (dy, x, up))
    zero = dsl.broadcast(tvm.const(0, "float32"), [1])
    results = _gradients(dsl, upstream, values, factor, activation, with_y)
    return [rounded(zero if result is None else result, x.dtype) for result in results]


@entry(ACTIVATION_GRAD)
def fused_activation_grad(
    dy: TensorInfo,
    x: TensorInfo,
    up: TensorInfo | None,
    dx: TensorInfo,
    dup: TensorInfo,
    y: TensorInfo,
    activation: str,
    with_y: bool,
    kernel_name: str,
) -> None:
    """Build the kernel. Any size may be unknown."""
    build_elementwise(problem_of(dy, x, up, dx, dup, y, activation, with_y), kernel_name)


def problem_of(
    dy: TensorInfo,
    x: TensorInfo,
    up: TensorInfo | None,
    dx: TensorInfo,
    dup: TensorInfo,
    y: TensorInfo,
    activation: str,
    with_y: bool,
) -> Problem:
    name = f"{ACTIVATION_GRAD.op_type} activation={activation} with_y={with_y}"
    formula = functools.partial(_gradients, activation=activation, with_y=with_y)
    return Problem(name, formula, {"dy": dy, "x": x, "up": up}, {"dx": dx, "dup": dup, "y": y})


check_supported = support_check(ACTIVATION_GRAD)
