"""GELU+MatMul in PyTorch: gradients from its own operators, and autocast."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def gelu_matmul_autocast(x: Tensor, w: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
    """As for `linear`."""
    dtype = torch.get_autocast_dtype("cpu")
    return x.to(dtype), w.to(dtype), None if bias is None else bias.float()


def gradients(
    upstream: list[Tensor], inputs: dict[str, Any], wanted: Collection[str], approximate: str, transpose_w: bool, _: str
) -> dict[str, Tensor]:
    x, w = inputs["x"], inputs["w"]
    rows, dy = x.unsqueeze(0).flatten(0, -2), upstream[0].unsqueeze(0).flatten(0, -2)  # [M, K] and [M, N]
    found = {}
    if "x" in wanted:
        dgelu = dy @ (w if transpose_w else w.T)
        found["x"] = torch.ops.aten.gelu_backward(dgelu, rows, approximate=approximate).reshape(x.shape)
    if "w" in wanted:
        gelu = functional.gelu(rows, approximate=approximate)
        found["w"] = dy.T @ gelu if transpose_w else gelu.T @ dy
    if "bias" in wanted:
        found["bias"] = dy.sum(0)
    return found
