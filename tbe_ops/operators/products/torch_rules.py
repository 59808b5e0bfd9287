"""The activations and their products in PyTorch: gradients from its own operators, and autocast."""

from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tbe_ops.operators.products.slopes import left_factor

_MATH = SimpleNamespace(
    maximum=torch.clamp_min, minimum=torch.clamp_max, sigmoid=torch.sigmoid, exp=torch.exp, erfc=torch.erfc
)


def gelu_matmul_autocast(*inputs: Any) -> tuple[Any, ...]:
    """As for `linear`."""
    dtype, bias = torch.get_autocast_dtype("cpu"), inputs[-1]
    return *(factor.to(dtype) for factor in inputs[:-1]), None if bias is None else bias.float()


gated_matmul_autocast = gelu_matmul_autocast


def gated_activation_autocast(gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """The narrower is widened, as by `*`."""
    dtype = torch.promote_types(gate.dtype, up.dtype)
    return gate.to(dtype), up.to(dtype)


def gradients(
    upstream: list[Tensor], inputs: dict[str, Any], wanted: Collection[str], form: str, *product_attributes: Any
) -> dict[str, Tensor]:
    names, (dy,) = [name for name in ("x", "gate", "up") if name in inputs], upstream
    if form in ("tanh", "none"):  # `patch` must not slow training down, so these are the stock layer's own kernels
        left = functional.gelu(inputs["x"], approximate=form)
    else:
        left, slopes = left_factor(_MATH, form)([inputs[name] for name in names])

    found, d_left = {}, dy
    if "w" in inputs:
        w, (transpose_w, _) = inputs["w"], product_attributes
        rows, dy_rows = left.unsqueeze(0).flatten(0, -2), dy.unsqueeze(0).flatten(0, -2)  # [M, K] and [M, N]
        if "w" in wanted:
            found["w"] = dy_rows.T @ rows if transpose_w else rows.T @ dy_rows
        if "bias" in wanted:
            found["bias"] = dy_rows.sum(0)
        if not any(name in wanted for name in names):
            return found
        d_left = (dy_rows @ (w if transpose_w else w.T)).reshape(left.shape)
    if form in ("tanh", "none"):
        return found | {"x": torch.ops.aten.gelu_backward(d_left, inputs["x"], approximate=form)}
    return found | {name: d_left * slope for name, slope in zip(names, slopes, strict=True) if name in wanted}
