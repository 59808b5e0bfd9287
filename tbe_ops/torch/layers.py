"""Modules with the constructor arguments and the weight names of PyTorch's own."""

from typing import Any

import torch
from torch import Tensor, nn

from tbe_ops.core.errors import ArgumentError
from tbe_ops.operators.rope.tables import rope_tables
from tbe_ops.torch import functions

_DEFAULT_RMS_EPSILON = torch.finfo(torch.float32).eps  # nn.RMSNorm's, which also computes in float32


class LayerNorm(nn.LayerNorm):
    """`nn.LayerNorm` as one FusedLayerNorm."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.layer_norm(input, self.weight, self.bias, **norm_options(self, input))


class RMSNorm(nn.RMSNorm):
    """`nn.RMSNorm` as one FusedRmsNorm."""

    def forward(self, x: Tensor) -> Tensor:
        return functions.rms_norm(x, self.weight, **norm_options(self, x))


class AddLayerNorm(nn.LayerNorm):
    """Returns `nn.LayerNorm` of x + residual, and that sum."""

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return functions.add_layer_norm(x, residual, self.weight, self.bias, **norm_options(self, x))


class AddRMSNorm(nn.RMSNorm):
    """Returns `nn.RMSNorm` of x + residual, and that sum."""

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return functions.add_rms_norm(x, residual, self.weight, **norm_options(self, x))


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
        return functions.gelu_matmul(input, self.weight, self.bias, approximate=self.approximate, transpose_w=True)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, approximate={self.approximate!r}"


class RotaryEmbedding(nn.Module):
    """Rotates the first `rotary_dim` elements of each head, for positions below `max_length`.

    Its tables are buffers that stay out of the `state_dict`.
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
        for name, table in zip(("cos", "sin"), rope_tables(max_length, rotary_dim, base=base), strict=True):
            self.register_buffer(name, torch.tensor(table), persistent=False)

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        return functions.rope(
            x, self.cos, self.sin, mode=self.mode, layout=self.layout, positions=positions, rotary_dim=self.rotary_dim
        )

    def extra_repr(self) -> str:
        return f"{self.rotary_dim}, {self.max_length}, base={self.base}, mode={self.mode!r}, layout={self.layout!r}"


def norm_options(norm: nn.LayerNorm | nn.RMSNorm, x: Tensor) -> dict[str, Any]:
    shape = norm.normalized_shape
    if norm.weight is None and x.shape[-len(shape) :] != shape:  # otherwise the operator holds x against gamma
        raise ArgumentError(f"{type(norm).__name__}: x has shape {tuple(x.shape)}; it must end in {shape}")
    epsilon = _DEFAULT_RMS_EPSILON if norm.eps is None else norm.eps
    return {"axis": list(range(-len(shape), 0)), "epsilon": epsilon}
