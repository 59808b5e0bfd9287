"""The six functions on tensors. Their arguments mean what they do in `tbe_ops`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tbe_ops.core.errors import ArgumentError
from tbe_ops.torch.library import CALLS
from tbe_ops.torch.tensors import dtype_name

Axis = int | Sequence[int]


def gelu_matmul(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    approximate: str = "tanh",
    transpose_w: bool = False,
    out_dtype: torch.dtype | str | None = None,
) -> Tensor:
    """GELU(x) · w + bias. w is [K, N], or [N, K] with `transpose_w`. Autocast treats it like `linear`."""
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        x, w = x.to(dtype), w.to(dtype)
        bias = None if bias is None else bias.float()
    result_dtype = "same" if out_dtype is None else dtype_name(out_dtype)
    if result_dtype == dtype_name(x.dtype):
        result_dtype = "same"
    return CALLS["gelu_matmul"](x, w, bias, approximate, transpose_w, result_dtype)


def layer_norm(
    x: Tensor, gamma: Tensor | None = None, beta: Tensor | None = None, *, axis: Axis = -1, epsilon: float = 1e-5
) -> Tensor:
    """(x − mean) / √(variance + epsilon) · gamma + beta, over exactly the axes that `axis` names."""
    return CALLS["layer_norm"](x, _gamma(gamma, beta), beta, _axes(axis), float(epsilon))


def rms_norm(x: Tensor, gamma: Tensor | None = None, *, axis: Axis = -1, epsilon: float = 1e-6) -> Tensor:
    """x / √(mean(x²) + epsilon) · gamma, over exactly the axes that `axis` names."""
    return CALLS["rms_norm"](x, gamma, _axes(axis), float(epsilon))


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """`layer_norm` of x + residual, and that sum."""
    return CALLS["add_layer_norm"](*_summands(x, residual), _gamma(gamma, beta), beta, _axes(axis), float(epsilon))


def add_rms_norm(
    x: Tensor, residual: Tensor, gamma: Tensor | None = None, *, axis: Axis = -1, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """`rms_norm` of x + residual, and that sum."""
    return CALLS["add_rms_norm"](*_summands(x, residual), gamma, _axes(axis), float(epsilon))


def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    mode: str = "half",
    layout: str = "BSND",
    positions: Tensor | None = None,
    rotary_dim: int | None = None,
) -> Tensor:
    """Rotary position embedding of the first `rotary_dim` elements of each head."""
    if rotary_dim == 0:  # as an attribute it would mean all of them
        raise ArgumentError("rope: rotary_dim is 0; it must be even, from 2 to x's head size")
    return CALLS["rope"](x, cos, sin, positions, mode, layout, rotary_dim or 0)


def _axes(axis: Axis) -> list[int]:
    return list(axis) if isinstance(axis, Sequence) else [axis]


def _gamma(gamma: Tensor | None, beta: Tensor | None) -> Tensor | None:
    """An exported node's inputs are positional, so beta cannot come without gamma."""
    return torch.ones_like(beta) if gamma is None and beta is not None else gamma


def _summands(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """Under autocast a 16-bit branch meets a float32 residual, and is widened as by `+`."""
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.promote_types(x.dtype, residual.dtype)
        return x.to(dtype), residual.to(dtype)
    return x, residual
