"""The cases in PyTorch, eager and compiled."""

import functools
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from tbe_ops.bench.timing import Formulation
from tbe_ops.core.workloads import NamedArrays, Workload
from tbe_ops.operators.registry import operators

Function = Callable[..., Any]

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def eager(case: Workload, inputs: NamedArrays, threads: int) -> Iterator[Formulation]:
    torch.set_num_threads(threads)
    for precision in _precisions(case):
        for name, function in _functions(case, inputs, precision, compiled=False).items():
            yield _formulation(name, _in_precision(function, case, inputs, precision), case, inputs, precision)


def compiled(case: Workload, inputs: NamedArrays, threads: int) -> Iterator[Formulation]:
    torch.set_num_threads(threads)
    torch.compiler.reset()  # or earlier cases' guards would be tried on every call
    # Inductor's own loops widen as they load, so only a library product has a precision to choose.
    for precision in _precisions(case) if case.is_product else [case.dtype]:
        for name, function in _functions(case, inputs, precision, compiled=True).items():
            # Freezing lets Inductor repack a weight once. Dynamo reads the setting too, so it is not a mere option.
            with torch._inductor.config.patch(freezing=case.is_product):
                optimised = torch.compile(
                    _in_precision(function, case, inputs, precision), fullgraph=True, dynamic=False
                )
                formulation = _formulation(name, optimised, case, inputs, precision)
                formulation.results()
            yield formulation


def _formulation(name: str, function: Function, case: Workload, inputs: NamedArrays, precision: str) -> Formulation:
    activations = [_tensor(array, case.dtype) for key, array in inputs.items() if key in case.activations]
    return Formulation(
        f"{name} in {precision}",
        functools.partial(function, *activations),
        lambda result: result.float().numpy(),
        torch.inference_mode,
    )


def _tensor(array: np.ndarray, dtype: str) -> torch.Tensor:
    return torch.tensor(array.astype(np.float32), dtype=_DTYPES[dtype])


def _precisions(case: Workload) -> list[str]:
    if case.dtype == "fp32" or (case.is_product and case.shape[0] >= 64 and _product_is_emulated(case.dtype)):
        return ["fp32"]
    return [case.dtype, "fp32"]


@functools.cache
def _product_is_emulated(dtype: str) -> bool:
    """Without instructions for a 16-bit type, PyTorch can take minutes over a large product. Try a small one."""

    def seconds(name: str) -> float:
        x, w = torch.ones(64, 512, dtype=_DTYPES[name]), torch.ones(512, 512, dtype=_DTYPES[name])
        return min(min(timeit.repeat(functools.partial(torch.mm, x, b), number=1, repeat=5)) for b in (w, w.T))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # waiting for a busy core would swamp so short a measurement
    try:
        return seconds(dtype) > 3 * seconds("fp32")
    finally:
        torch.set_num_threads(threads)


def _in_precision(function: Function, case: Workload, inputs: NamedArrays, precision: str) -> Function:
    if precision == case.dtype:
        return function
    dtype = _DTYPES[case.dtype]

    def widened(*activations: torch.Tensor) -> torch.Tensor:
        return function(*[each.float() for each in activations]).to(dtype)

    def widened_with_residual(x: torch.Tensor, residual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        y, total = function(x.float(), residual)
        return y.to(dtype), total.to(dtype)

    return widened_with_residual if "residual" in inputs else widened


def _functions(case: Workload, inputs: NamedArrays, precision: str, *, compiled: bool) -> dict[str, Function]:
    """Functions of the activations, with the weights already in `precision`."""
    weights = [_tensor(array, precision) for key, array in inputs.items() if key not in case.activations]
    return operators()[case.operator].required_part("torch_peers").formulations(case, weights, compiled)
