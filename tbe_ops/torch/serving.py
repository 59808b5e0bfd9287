"""Which tensors the operators take, and on which devices."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from tbe_ops.core.declarations import Declaration, packaged_declarations
from tbe_ops.core.errors import ArgumentError
from tbe_ops.torch import npu

Dtypes = tuple[torch.dtype | None, ...]  # of an operator's inputs, with None for one that is absent

_PLAIN = (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)  # the last two stand in while tracing


def _dtypes_on_cpu(declaration: Declaration) -> frozenset[Dtypes]:
    choices = (
        ([getattr(torch, combination[each.name][0]), *[None] * each.optional] for each in declaration.inputs)
        for combination in declaration.combinations()
    )
    return frozenset(dtypes for each in choices for dtypes in itertools.product(*each))


_ON_CPU = {name: _dtypes_on_cpu(declaration) for name, declaration in packaged_declarations().items()}


def serves(name: str, *inputs: Any) -> bool:
    """Whether these are plain dense tensors on one device, in dtypes that the operator takes there.

    `inputs` are all that it declares, with None for an absent one. Their shapes are not looked at, nor is autocast.
    """
    if type(inputs[0]) not in _PLAIN:
        return False
    device = inputs[0].device
    dtypes: list[torch.dtype | None] = []
    for tensor in inputs:
        if tensor is None:
            dtypes.append(None)
        elif type(tensor) in _PLAIN and tensor.layout is torch.strided and tensor.device == device:
            if tensor.is_nested:
                return False
            dtypes.append(tensor.dtype)
        else:
            return False
    if inputs[0].is_cpu:
        return tuple(dtypes) in _ON_CPU[name]
    return device.type == "npu" and npu.serves(name, tuple(dtypes))


def is_in_order(tensor: torch.Tensor) -> bool:
    """False for a transposed view. PyTorch's arithmetic keeps such an order in its result, where `view` may need it."""
    if tensor.is_contiguous():
        return True
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return all(outer >= inner for outer, inner in itertools.pairwise(strides))


def is_under_autocast(tensor: torch.Tensor) -> bool:
    """The tensor is looked at last, since `torch.fx` cannot branch on its stand-in."""
    if not torch._C._is_any_autocast_enabled():
        return False
    return tensor.device.type in ("cpu", "npu") and torch.is_autocast_enabled(tensor.device.type)


def check_devices(caller: str, given: Mapping[str, torch.Tensor]) -> None:
    """Tensors on the meta device pass if all are."""
    first, device = next((name, tensor.device) for name, tensor in given.items())
    for name, tensor in given.items():
        if tensor.device.type not in ("cpu", "npu", "meta"):
            raise ArgumentError(
                f"{caller}: {name} is on {tensor.device}; in PyTorch the operators run on the CPU and on "
                "an Ascend NPU only. Move it with .cpu()"
            )
        if tensor.device != device:
            raise ArgumentError(f"{caller}: {name} is on {tensor.device}; it must be on {device}, as {first} is")
