"""The norms in PyTorch: gradients from its own operators, and autocast."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor


def add_layer_norm_autocast(x: Tensor, residual: Tensor, *parameters: Any) -> tuple[Any, ...]:
    """A 16-bit branch meets a float32 residual, and is widened as by `+`."""
    dtype = torch.promote_types(x.dtype, residual.dtype)
    return x.to(dtype), residual.to(dtype), *parameters


add_rms_norm_autocast = add_layer_norm_autocast


def gradients(
    upstream: list[Tensor], inputs: dict[str, Any], wanted: Collection[str], axes: list[int], epsilon: float
) -> dict[str, Tensor]:
    """All four norms, with the normalised axes moved to the end, where gamma broadcasts."""
    x = inputs["x"] + inputs["residual"] if "residual" in inputs else inputs["x"]
    axes, last = sorted(axis % x.ndim for axis in axes), list(range(-len(axes), 0))
    x, dy = x.movedim(axes, last), upstream[0].movedim(axes, last)
    if "beta" in inputs:
        dx, found = _layer_norm(dy, x, inputs["gamma"], inputs["beta"], wanted, last, epsilon)
    else:
        dx, found = _rms_norm(dy, x, inputs["gamma"], wanted, last, epsilon)
    dx = dx.movedim(last, axes)
    if "residual" in inputs:
        dx = dx + upstream[1]
    return {**found, "x": dx, "residual": dx}


def _layer_norm(
    dy: Tensor, x: Tensor, gamma: Any, beta: Any, wanted: Collection[str], axes: list[int], epsilon: float
) -> tuple[Tensor, dict[str, Tensor]]:
    x, shape = x.contiguous(), x.shape[axes[0] :]
    _, mean, scale = torch.native_layer_norm(x.detach(), shape, None, None, epsilon)
    dx, dgamma, dbeta = torch.ops.aten.native_layer_norm_backward(
        dy.contiguous(), x, shape, mean, scale, gamma, beta, [True, "gamma" in wanted, "beta" in wanted]
    )
    return dx, {"gamma": dgamma, "beta": dbeta}


def _rms_norm(
    dy: Tensor, x: Tensor, gamma: Any, wanted: Collection[str], axes: list[int], epsilon: float
) -> tuple[Tensor, dict[str, Tensor]]:
    scale = (x.square().mean(axes, keepdim=True) + epsilon).rsqrt()
    unit = x * scale
    found = {"gamma": (dy * unit).sum_to_size(gamma.shape)} if "gamma" in wanted else {}
    dunit = dy if gamma is None else dy * gamma
    return torch.addcmul(dunit, unit, (dunit * unit).mean(axes, keepdim=True), value=-1) * scale, found
