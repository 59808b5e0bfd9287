"""Modules with the constructor arguments and the weight names of PyTorch's own.

Like those, the norms and `GeluLinear` take any tensor. PyTorch computes what the operator does not serve.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.quantization.quantization_mappings import DEFAULT_STATIC_QUANT_MODULE_MAPPINGS as _QUANTISED
from torch.nn import functional
from torch.nn.modules import normalization

from tbe_ops.core.errors import ArgumentError
from tbe_ops.operators.rope.tables import rope_tables
from tbe_ops.torch import functions
from tbe_ops.torch.serving import is_under_autocast, serves

DEFAULT_RMS_EPSILON = torch.finfo(torch.float32).eps  # nn.RMSNorm's, which also computes in float32
_OF_PYTORCH = [each.forward for each in (nn.LayerNorm, nn.RMSNorm) if each.forward.__globals__ is vars(normalization)]


def _marking(stock: Any) -> Callable[..., None]:
    """A constructor by which `unpatch` tells a layer that was built as ours from one that `patch` changed."""

    @functools.wraps(stock.__init__)
    def construct(self: Any, *arguments: Any, **options: Any) -> None:
        stock.__init__(self, *arguments, **options)
        self.built_fused = True

    return construct


class LayerNorm(nn.LayerNorm):
    """`nn.LayerNorm` as one FusedLayerNorm."""

    __init__ = _marking(nn.LayerNorm)

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not torch.jit.is_scripting():  # TorchScript skips the block only under this very test
            if nn.LayerNorm.forward not in _OF_PYTORCH:
                return nn.LayerNorm.forward(self, input)
            if serves("layer_norm", input, weight, bias) and not autocast_widens(input):
                return functions.layer_norm(input, weight, bias, axis=_axes(self, input, weight), epsilon=self.eps)
        return functional.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


class RMSNorm(nn.RMSNorm):
    """`nn.RMSNorm` as one FusedRmsNorm."""

    __init__ = _marking(nn.RMSNorm)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if not torch.jit.is_scripting():
            if nn.RMSNorm.forward not in _OF_PYTORCH:
                return nn.RMSNorm.forward(self, x)
            if serves("rms_norm", x, weight) and not autocast_widens(x):
                return functions.rms_norm(x, weight, axis=_axes(self, x, weight), epsilon=_epsilon(self))
        return functional.rms_norm(x, self.normalized_shape, weight, self.eps)


class AddLayerNorm(nn.LayerNorm):
    """Returns `nn.LayerNorm` of x + residual, and that sum."""

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return add_norm(self, x, residual) or (super().forward(total := x + residual), total)


class AddRMSNorm(nn.RMSNorm):
    """Returns `nn.RMSNorm` of x + residual, and that sum."""

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return add_norm(self, x, residual) or (super().forward(total := x + residual), total)


NORMS = (LayerNorm, RMSNorm, AddLayerNorm, AddRMSNorm)
PLAIN_NORMS = (LayerNorm, RMSNorm, nn.LayerNorm, nn.RMSNorm)
_QUANTISED[LayerNorm] = _QUANTISED[nn.LayerNorm]  # static quantisation goes by the exact class


class GeluLinear(nn.Linear):
    """`nn.GELU(approximate)` and then `nn.Linear`. As there, the default is the erf form."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        approximate: str = "none",
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.approximate = approximate

    def forward(self, input: Tensor) -> Tensor:
        w, bias = self.weight, self.bias
        if narrow := isinstance(input, Tensor) and input.dtype is not torch.float64 and autocast_dtype(input):
            input, w, bias = input.to(narrow), w.to(narrow), None if bias is None else bias.float()
        if serves("gelu_matmul", input, w, bias):
            return functions.gelu_matmul(input, w, bias, approximate=self.approximate, transpose_w=True)
        if self.approximate == "sigmoid":
            return super().forward(input * torch.sigmoid(1.702 * input))
        return super().forward(functional.gelu(input, approximate=self.approximate))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, approximate={self.approximate!r}"


class RotaryEmbedding(nn.Module):
    """Rotates the first `rotary_dim` elements of each head, for positions below `max_length`.

    Its tables are buffers that stay out of the `state_dict`. They follow the module to a device, but stay float32.
    """

    def __init__(
        self,
        rotary_dim: int,
        max_length: int = 2048,
        *,
        base: float = 10000.0,
        mode: str = "half",
        layout: str = "BSND",
    ) -> None:
        super().__init__()
        self.rotary_dim, self.max_length, self.base, self.mode, self.layout = rotary_dim, max_length, base, mode, layout
        self._make_tables(None)

    def _make_tables(self, device: torch.device | None) -> None:
        tables = rope_tables(self.max_length, self.rotary_dim, base=self.base)
        with torch.inference_mode(False):
            for name, table in zip(("cos", "sin"), tables, strict=True):
                self.register_buffer(name, torch.tensor(table, device=device), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "RotaryEmbedding":
        """A cast would round the tables, and `to_empty` would leave them unset."""
        before = self.cos
        super()._apply(fn, recurse)
        if self.cos is not before:
            self._make_tables(self.cos.device)
        return self

    def reset_parameters(self) -> None:
        """FSDP calls this on a module that was built on the meta device."""
        self._make_tables(self.cos.device)

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        if self.cos.is_meta and not x.is_meta:  # the weights were assigned from a file, which has no tables
            self._make_tables(x.device)
        return functions.rope(
            x, self.cos, self.sin, mode=self.mode, layout=self.layout, positions=positions, rotary_dim=self.rotary_dim
        )

    def extra_repr(self) -> str:
        return f"{self.rotary_dim}, {self.max_length}, base={self.base}, mode={self.mode!r}, layout={self.layout!r}"


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """What autocast narrows the factors of a product to on x's device, if it is on."""
    return torch.get_autocast_dtype(x.device.type) if is_under_autocast(x) else None


def autocast_widens(x: Tensor) -> bool:
    """Off the CPU, autocast may have a norm return float32."""
    return not x.is_cpu and x.dtype is not torch.float32 and is_under_autocast(x)


def is_unchanged(norm: Any) -> bool:
    """False if another library has replaced the `forward` of PyTorch's class."""
    return (nn.LayerNorm if isinstance(norm, nn.LayerNorm) else nn.RMSNorm).forward in _OF_PYTORCH


def add_norm(norm: Any, x: Any, residual: Any) -> tuple[Tensor, Tensor] | None:
    """None if the operator does not serve these tensors."""
    if not (isinstance(x, Tensor) and isinstance(residual, Tensor) and is_unchanged(norm)):
        return None
    if x.dtype is not residual.dtype:  # as under autocast, where a 16-bit branch meets a float32 residual
        dtype = torch.result_type(x, residual)
        x, residual = x.to(dtype), residual.to(dtype)
    is_centred = isinstance(norm, nn.LayerNorm)
    weights = (norm.weight, norm.bias) if is_centred else (norm.weight,)
    if not serves("add_layer_norm" if is_centred else "add_rms_norm", x, residual, *weights):
        return None
    if x.shape != residual.shape or autocast_widens(x):
        return None
    operator = functions.add_layer_norm if is_centred else functions.add_rms_norm
    return operator(x, residual, *weights, axis=_axes(norm, x, weights[0]), epsilon=_epsilon(norm))


def _axes(norm: nn.LayerNorm | nn.RMSNorm, x: Tensor, weight: Tensor | None) -> int | list[int]:
    shape = tuple(norm.normalized_shape)
    if weight is None and x.shape[-len(shape) :] != shape:  # otherwise the operator holds x against gamma
        raise ArgumentError(f"{type(norm).__name__}: x has shape {tuple(x.shape)}; it must end in {shape}")
    return -1 if len(shape) == 1 else list(range(-len(shape), 0))


def _epsilon(norm: nn.LayerNorm | nn.RMSNorm) -> float:
    return DEFAULT_RMS_EPSILON if norm.eps is None else norm.eps
