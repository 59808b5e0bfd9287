"""The operators and PyTorch's own layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import tbe_ops.torch
from tbe_ops.bench.frameworks import chain
from tbe_ops.bench.timing import Formulation
from tbe_ops.core.workloads import Workload
from tbe_ops.native import host
from tbe_ops.operators.registry import operators
from tbe_ops.torch.tensors import as_tuple, to_tensor


def contenders(operator: str, arguments: dict[str, Any], nodes: int = 1) -> dict[str, Callable[[], object]]:
    torch.set_num_threads(host.thread_count())
    given = {name: to_tensor(value) if isinstance(value, np.ndarray) else value for name, value in arguments.items()}
    x = given.pop("x")
    ours = partial(getattr(tbe_ops.torch, operator), **given)
    stock = operators()[operator].required_part("torch_peers").stock(operator, given)
    return {"in graph": partial(chain(ours, nodes), x), "stock": partial(chain(stock, nodes), x)}


def both_passes(case: Workload) -> tuple[list[Formulation], list[np.ndarray]]:
    """Ours, PyTorch eager and PyTorch compiled, each giving its results and every gradient; and those in float64."""
    torch.set_num_threads(host.thread_count())
    torch.compiler.reset()  # or earlier cases' guards would be tried on every call
    torch.manual_seed(0)
    operator, arrays = operators()[case.operator], case.inputs()
    count = sum(name in case.activations for name in arrays)
    inputs = [to_tensor(array).clone().requires_grad_() for array in arrays.values()]
    upstream = [torch.randn(case.result_shape).to(inputs[0].dtype) for _ in operator.declaration.outputs]

    def stock(tensors: list[torch.Tensor]) -> Callable[..., Any]:
        """The first formulation changes nothing in place."""
        return next(iter(operator.required_part("torch_peers").formulations(case, tensors[count:], False).values()))

    def passes(name: str, forward: Callable[[], Any], tensors: list[Any], upstream: list[Any]) -> Formulation:
        def call() -> tuple[torch.Tensor, ...]:
            results = as_tuple(forward())
            return *results, *torch.autograd.grad(results, tensors, upstream)

        return Formulation(name, call, lambda tensor: tensor.detach().float().numpy())

    forwards = {
        "tbe-ops": partial(getattr(tbe_ops.torch, case.operator), *inputs, **case.attributes),
        "eager": partial(stock(inputs), *inputs[:count]),
        "compiled": partial(torch.compile(stock(inputs), fullgraph=True, dynamic=False), *inputs[:count]),
    }
    wide = [each.detach().double().requires_grad_() for each in inputs]
    exact = passes("float64", partial(stock(wide), *wide[:count]), wide, [each.double() for each in upstream])
    return [passes(name, forward, inputs, upstream) for name, forward in forwards.items()], exact.results()
