"""An operator's arguments and results, and the way between tensors and NumPy arrays, which share their memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

from tbe_ops.core.arrays import bfloat16
from tbe_ops.core.declarations import Declaration

Inputs = tuple[torch.Tensor | None, ...]  # all that are declared
Values = tuple[Any, ...]  # of all the attributes, in their declared order, with tuples for lists

_BFLOAT16 = bfloat16()


def split_arguments(declaration: Declaration, arguments: Sequence[Any]) -> tuple[Inputs, Values]:
    count = len(declaration.inputs)
    return tuple(arguments[:count]), tuple([tuple(each) if type(each) is list else each for each in arguments[count:]])


def named_values(declaration: Declaration, values: Values) -> dict[str, Any]:
    return {attribute.name: value for attribute, value in zip(declaration.attributes, values, strict=True)}


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if type(results) is tuple else (results,)


class _Exported:
    """`Tensor.numpy` would forbid the storage ever to be resized, and `Tensor.__dlpack__` takes microseconds."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __dlpack__(self, **_: object) -> Any:
        return to_dlpack(self._tensor)


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """Copies only a tensor that is not dense."""
    tensor = tensor.contiguous()
    if tensor.dtype is torch.bfloat16:  # NumPy's DLPack has no such type
        return np.from_dlpack(_Exported(tensor.view(torch.int16))).view(_BFLOAT16)
    return np.from_dlpack(_Exported(tensor))


def to_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
