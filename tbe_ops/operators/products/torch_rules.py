"""The activations and their products under PyTorch's autocast and vmap."""

from typing import Any

import torch
from torch import Tensor

ROW_INPUTS = ("x", "gate", "up")


def gelu_matmul_autocast(*inputs: Any) -> tuple[Any, ...]:
    """As for `linear`."""
    dtype, bias = torch.get_autocast_dtype(inputs[0].device.type), inputs[-1]
    return *(factor.to(dtype) for factor in inputs[:-1]), None if bias is None else bias.float()


gated_matmul_autocast = gelu_matmul_autocast


def gated_activation_autocast(gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """The narrower is widened, as by `*`."""
    dtype = torch.promote_types(gate.dtype, up.dtype)
    return gate.to(dtype), up.to(dtype)
