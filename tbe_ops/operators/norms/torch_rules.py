"""The norms under PyTorch's autocast and vmap."""

from typing import Any

import torch
from torch import Tensor

ROW_INPUTS = ("x", "residual")


def add_layer_norm_autocast(x: Tensor, residual: Tensor, *parameters: Any) -> tuple[Any, ...]:
    """A 16-bit branch meets a float32 residual, and is widened as by `+`."""
    dtype = torch.promote_types(x.dtype, residual.dtype)
    return x.to(dtype), residual.to(dtype), *parameters


add_rms_norm_autocast = add_layer_norm_autocast
