"""What the operators' gradients for MindSpore share. It compiles this source in GRAPH_MODE, with sizes unknown."""

from collections.abc import Callable
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

Tensors = tuple[Tensor, ...]
Backward = Callable[[Tensors, Any], Tensors]  # from the inputs and the result's gradient to the inputs' gradients


def wide(tensor: Tensor) -> Tensor:
    return ops.cast(tensor, ms.float32)


def like(gradient: Tensor, tensor: Tensor) -> Tensor:
    return ops.cast(gradient, tensor.dtype)


def sum_over(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    return ops.ReduceSum()(tensor, axes) if axes else tensor  # to MindSpore, no axes means all


def as_rows(tensor: Tensor) -> Tensor:
    return ops.reshape(wide(tensor), (-1, tensor.shape[-1]))
