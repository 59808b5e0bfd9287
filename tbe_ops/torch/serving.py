"""Which tensors the operators take, and on which devices."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from tbe_ops.core.declarations import Combination, Declaration, packaged_declarations
from tbe_ops.core.errors import ArgumentError

Dtypes = tuple[torch.dtype | None, ...]  # of an operator's inputs, with None for one that is absent

_PLAIN = (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)  # the last two stand in while tracing
_DTYPES: dict[str, dict[str, frozenset[Dtypes]]] = {}  # by the type of device, and then by operator


def admit(device_type: str, combinations: Callable[[Declaration], Iterable[Combination]]) -> None:
    """Say that the operators have kernels on this type of device, for these combinations of dtypes."""

    def choices(declaration: Declaration, combination: Combination) -> Iterable[Dtypes]:
        return itertools.product(
            *([getattr(torch, combination[each.name][0]), *[None] * each.optional] for each in declaration.inputs)
        )

    _DTYPES[device_type] = {
        name: frozenset(dtypes for each in combinations(declaration) for dtypes in choices(declaration, each))
        for name, declaration in packaged_declarations().items()
    }


admit("cpu", Declaration.combinations)


def serves(name: str, *inputs: Any) -> bool:
    """Whether these are plain dense tensors on one device, in dtypes that the operator takes there.

    `inputs` are all that it declares, with None for an absent one. Their shapes are not looked at, nor is autocast.
    """
    if type(inputs[0]) not in _PLAIN:
        return False
    device, dtypes = inputs[0].device, []
    for tensor in inputs:
        if tensor is None:
            dtypes.append(None)
        elif type(tensor) in _PLAIN and tensor.layout is torch.strided and tensor.device == device:
            if tensor.is_nested:
                return False
            dtypes.append(tensor.dtype)
        else:
            return False
    device_type = "cpu" if inputs[0].is_cpu else device.type  # which is slow to read
    return device_type in _DTYPES and tuple(dtypes) in _DTYPES[device_type][name]


def is_under_autocast(tensor: torch.Tensor) -> bool:
    for device_type in _DTYPES:  # noqa: SIM110  # `any` takes twice as long
        if torch.is_autocast_enabled(device_type) and tensor.device.type == device_type:
            return True
    return False


def check_devices(caller: str, given: Mapping[str, torch.Tensor]) -> None:
    """Tensors on the meta device pass if all are."""
    first, device = next((name, tensor.device) for name, tensor in given.items())
    for name, tensor in given.items():
        if tensor.device.type not in (*_DTYPES, "meta"):
            raise ArgumentError(
                f"{caller}: {name} is on {tensor.device}; in PyTorch the operators run on the "
                f"{' and the '.join(map(str.upper, _DTYPES))} only. Move it with .cpu()"
            )
        if tensor.device != device:
            raise ArgumentError(f"{caller}: {name} is on {tensor.device}; it must be on {device}, as {first} is")
