"""The activations and their products as PyTorch computes them, for the benchmark."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from tbe_ops.core.workloads import Workload

Formulations = dict[str, Callable[..., Any]]


def formulations(case: Workload, weights: list[torch.Tensor], compiled: bool) -> Formulations:
    if not case.is_product:
        return {"silu, mul": _gated} if compiled else {"silu, mul": _gated, "silu, mul_": _gated_in_place}
    if case.operator == "gelu_matmul":
        return _products(lambda x: functional.gelu(x, approximate="tanh"), case, compiled, *weights)
    return _products(_gated if compiled else _gated_in_place, case, compiled, *weights)


def _gated(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return functional.silu(gate) * up


def _gated_in_place(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return functional.silu(gate).mul_(up)


def _products(
    left: Callable[..., torch.Tensor], case: Workload, compiled: bool, w: torch.Tensor, bias: torch.Tensor | None = None
) -> Formulations:
    """PyTorch has other kernels for each order of w in memory, so it gets both."""
    w = w.T if case.transpose_w else w
    by_rows, by_columns = w.contiguous(), torch.nn.Parameter(w.T.contiguous(), requires_grad=False)
    bias = None if bias is None else torch.nn.Parameter(bias, requires_grad=False)

    def addmm(*activations: torch.Tensor) -> torch.Tensor:
        return left(*activations) @ by_rows if bias is None else torch.addmm(bias, left(*activations), by_rows)

    def linear(*activations: torch.Tensor) -> torch.Tensor:
        return functional.linear(left(*activations), by_columns, bias)

    return {"frozen linear": linear} if compiled else {"mm" if bias is None else "addmm": addmm, "linear": linear}


def stock(operator: str, given: dict[str, Any]) -> Callable[[torch.Tensor], torch.Tensor]:
    weight = given["w"] if given["transpose_w"] else given["w"].T.contiguous()
    if given["approximate"] == "sigmoid":
        return lambda x: functional.linear(x * torch.sigmoid(1.702 * x), weight, given["bias"])
    return lambda x: functional.linear(functional.gelu(x, approximate=given["approximate"]), weight, given["bias"])
