"""Each norm as PyTorch computes it, for the benchmark."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from tbe_ops.core.workloads import Workload
from tbe_ops.operators.norms.benchmark import EPSILON


def formulations(case: Workload, weights: list[torch.Tensor], compiled: bool) -> dict[str, Callable[..., Any]]:
    name = case.operator.removeprefix("add_")
    native, width = getattr(torch, name), case.shape[-1:]

    def norm(x: torch.Tensor) -> torch.Tensor:
        return native(x, width, *weights, EPSILON)

    def add_norm(x: torch.Tensor, residual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        total = x + residual
        return native(total, width, *weights, EPSILON), total

    return {name: norm if name == case.operator else add_norm}


def stock(operator: str, given: dict[str, Any]) -> Callable[[torch.Tensor], torch.Tensor]:
    weights = [given[name] for name in ("gamma", "beta") if name in given]
    norm, shape, epsilon = getattr(functional, operator), weights[0].shape, given["epsilon"]
    return lambda x: norm(x, shape, *weights, epsilon)
