"""GELU+MatMul as PyTorch computes it, for the benchmark."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from tbe_ops.core.workloads import Workload


def formulations(case: Workload, weights: list[torch.Tensor], compiled: bool) -> dict[str, Callable[..., Any]]:
    """PyTorch has other kernels for each order of w in memory, so it gets both."""
    w, bias = weights
    w = w.T if case.transpose_w else w
    by_rows = w.contiguous()
    by_columns, bias = (torch.nn.Parameter(weight, requires_grad=False) for weight in (w.T.contiguous(), bias))

    def addmm(x: torch.Tensor) -> torch.Tensor:
        return torch.addmm(bias, functional.gelu(x, approximate="tanh"), by_rows)

    def linear(x: torch.Tensor) -> torch.Tensor:
        return functional.linear(functional.gelu(x, approximate="tanh"), by_columns, bias)

    return {"frozen linear": linear} if compiled else {"addmm": addmm, "linear": linear}


def stock(operator: str, given: dict[str, Any]) -> Callable[[torch.Tensor], torch.Tensor]:
    weight = given["w"] if given["transpose_w"] else given["w"].T.contiguous()
    return lambda x: functional.linear(functional.gelu(x, approximate=given["approximate"]), weight, given["bias"])
