"""Between tensors and NumPy arrays, sharing their memory."""

from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

from tbe_ops.core.arrays import bfloat16
from tbe_ops.core.errors import ArgumentError

_BFLOAT16 = bfloat16()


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


def device_error(caller: str, name: str, tensor: torch.Tensor) -> ArgumentError:
    return ArgumentError(
        f"{caller}: {name} is on {tensor.device}; in PyTorch the operators run on the CPU only. "
        "Move it with .cpu(), or export the model to ONNX to reach an NPU"
    )
