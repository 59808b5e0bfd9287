"""What the operators' derivatives are written in: `Arrays` of operators/differentiation.py, in PyTorch.

`flatten` is avoided, since the batching behind `is_grads_batched` lacks it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tbe_ops.core.declarations import framework_declarations

# By operator: call(values, *inputs). library.py adds each as it registers it, with derivatives that come from here.
CALLS: dict[str, Callable[..., Any]] = {}

maximum, minimum = torch.clamp_min, torch.clamp_max
rsqrt, sigmoid, exp, erfc, sum = torch.rsqrt, torch.sigmoid, torch.exp, torch.erfc, torch.sum


def operator(name: str, /, **attributes: Any) -> Callable[..., Any]:
    values = tuple(attributes[each.name] for each in framework_declarations()[name].attributes)
    return functools.partial(CALLS[name], values)


def wide(tensor: Tensor) -> Tensor:
    return tensor.float()


def cast(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.to(like.dtype)


def ones(shape: Sequence[int], like: Tensor) -> Tensor:
    return torch.ones(shape, dtype=like.dtype, device=like.device)


def arange(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def shape(tensor: Tensor) -> Sequence[int]:
    return tensor.shape


def reshape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor.reshape(shape)


def rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _moves(axes: tuple[int, ...], rank: int) -> tuple[list[int], list[int]]:
    return sorted(axis % rank for axis in axes), list(range(rank - len(axes), rank))


def merge(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    moved, kept = tensor.movedim(*_moves(axes, tensor.ndim)), tensor.ndim - len(axes)
    return moved.reshape(*moved.shape[:kept], math.prod(moved.shape[kept:]))


def unmerge(merged: Tensor, like: Tensor, axes: tuple[int, ...]) -> Tensor:
    places, last = _moves(axes, like.ndim)
    return merged.reshape(*merged.shape[:-1], *[like.shape[axis] for axis in places]).movedim(last, places)


def flip(tensor: Tensor, axis: int) -> Tensor:
    return tensor.flip(axis)


def take_rows(table: Tensor, index: Tensor) -> Tensor:
    return table[index]


def add_rows(values: Tensor, index: Tensor, count: int) -> Tensor:
    table = values.new_zeros(count, values.shape[-1])
    return table.index_add(0, index.expand(values.shape[:2]).flatten(), rows(values))


def mean(tensor: Tensor) -> Tensor:
    return tensor.mean(-1, keepdim=True)


def matmul(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
    return torch.mm(a.t() if transpose_a else a, b.t() if transpose_b else b)
