"""RoPE as PyTorch computes it, for the benchmark."""

from collections.abc import Callable
from typing import Any

import torch

from tbe_ops.core.workloads import Workload


def formulations(case: Workload, weights: list[torch.Tensor], compiled: bool) -> dict[str, Callable[..., Any]]:
    cos, sin = (table[:, None] for table in weights)
    half = cos.shape[-1]  # the tables are [S, 1, D / 2]
    whole_cos, signed_sin = torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1)

    def halves(x: torch.Tensor) -> torch.Tensor:
        first, second = x.chunk(2, -1)
        return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)

    def roll(x: torch.Tensor) -> torch.Tensor:
        return (x * whole_cos).addcmul_(x.roll(half, -1), signed_sin)

    def no_temporaries(x: torch.Tensor) -> torch.Tensor:
        y = x * whole_cos
        y[..., :half].addcmul_(x[..., half:], sin, value=-1)
        y[..., half:].addcmul_(x[..., :half], sin)
        return y

    return {"halves": halves} if compiled else {"roll": roll, "no temporaries": no_temporaries}


def stock(operator: str, given: dict[str, Any]) -> Callable[[torch.Tensor], torch.Tensor]:
    """PyTorch has no such layer, so this is how Hugging Face's Llama writes it."""
    cos, sin = (given[name].repeat(1, 2)[:, None] for name in ("cos", "sin"))
    half = cos.shape[-1] // 2
    return lambda x: x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin
