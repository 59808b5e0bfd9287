"""Which activation a module or a function is."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tbe_ops.torch.recognition.probing import (
    FLOATS,
    Probe,
    Settings,
    Unrecognised,
    Watch,
    agrees,
    apart,
    comparable,
    own_tensors,
    remembered,
)

_FORMULAS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


class Activation(NamedTuple):
    form: str
    function: Any  # or a module's `forward`
    settings: Settings | None  # of a module


def recognise(activation: Any) -> Activation:
    if isinstance(activation, nn.Module):
        return _of_module(activation)
    form = apart(lambda: _form(lambda watch, x: [watch.call(activation, x)]))
    return Activation(form, comparable(activation), None)


@remembered
def _of_module(module: nn.Module, probe: Probe) -> Activation:
    if module._modules or own_tensors(module):
        raise Unrecognised("it has weights")
    form = _form(lambda watch, x: probe.results(watch, x, {}))
    return Activation(form, type(module).forward, probe.settings)


def _form(results: Callable[[Watch, Tensor], Iterable[Any]]) -> str:
    points = torch.linspace(-12, 12, 96, dtype=torch.float32).view(2, 3, 16)
    inputs, watch = [points.flatten(0, 1), *(points.to(dtype) for dtype in FLOATS)], Watch(width_is_fixed=False)
    pairs = [(x, y) for x in inputs for y in results(watch, x)]
    for form, formula in _FORMULAS.items():
        if all(agrees(y, formula(x.double()), x.dtype) and y.dtype is x.dtype for x, y in pairs):
            return form
    raise Unrecognised("it is not SiLU or GELU")
