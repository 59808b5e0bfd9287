"""Ascend's storage formats, and conversion to and from them."""

from dataclasses import dataclass
from operator import index
from typing import Any

import numpy as np

from tbe_ops.core.arrays import as_array
from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.storage import BLOCK, IMAGE_FORMATS, arrange, axis_order, is_transposed, storage_shape

PLAIN_FORMATS = ("ND", *IMAGE_FORMATS)
BLOCKED_FORMATS = ("NC1HWC0", "FRACTAL_NZ")

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Tensor:
    """An array as an NPU stores it. `data` has the padded storage shape, and `ori_shape` is the logical one."""

    data: np.ndarray
    format: str
    ori_shape: Shape
    ori_format: str = "ND"

    def __post_init__(self) -> None:
        try:
            ori_shape = tuple(map(index, self.ori_shape))
        except TypeError:
            raise ArgumentError(f"Tensor: ori_shape is {self.ori_shape!r}; it must be a tuple of sizes") from None
        object.__setattr__(self, "ori_shape", ori_shape)
        object.__setattr__(self, "data", as_array(self.data, "Tensor: data"))
        _check_format("Tensor", ori_shape, self.format, self.ori_format)
        expected = storage_shape(ori_shape, self.format, self.ori_format)
        if self.data.shape != expected:
            raise ArgumentError(
                f"Tensor: data has shape {self.data.shape}, but {ori_shape} in {self.format} is stored as {expected}"
            )


def holding(like: Tensor, arrays: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """`like` with each array as its data. Skips the checks, which take longer than a small norm."""
    tensors: tuple[Tensor, ...] = ()
    for data in arrays:
        tensor = object.__new__(Tensor)
        fields = tensor.__dict__
        fields |= like.__dict__
        fields["data"] = data
        tensors += (tensor,)
    return tensors


def to_format(x: Any, format: str, *, ori_format: str | None = None) -> Tensor:
    """A copy of x stored in `format`, padded with zeros.

    `ori_format` says what x's axes are. NC1HWC0 takes "NCHW" (the default) or "NHWC".
    """
    if ori_format is None:
        ori_format = x.ori_format if isinstance(x, Tensor) else "ND"
        if ori_format == "ND" and format in ("NC1HWC0", *IMAGE_FORMATS):
            ori_format = "NCHW" if format == "NC1HWC0" else format
    array = to_nd(x) if isinstance(x, Tensor) else as_array(x, "to_format: x")
    _check_format("to_format", array.shape, format, ori_format)
    return Tensor(arrange(array, format, ori_format), format, array.shape, ori_format)


def to_nd(tensor: Tensor | Any) -> np.ndarray:
    """The logical array, without padding."""
    if not isinstance(tensor, Tensor):
        return as_array(tensor, "to_nd: tensor")
    data = tensor.data
    if tensor.format == "NC1HWC0":
        n, c1, h, w, _ = data.shape
        data = (
            data.transpose(0, 1, 4, 2, 3).reshape(n, c1 * BLOCK, h, w).transpose(axis_order("NCHW", tensor.ori_format))
        )
    elif tensor.format == "FRACTAL_NZ":
        *batch, n1, m1, _, _ = data.shape
        data = np.moveaxis(data, -4, -2).reshape(*batch, m1 * BLOCK, n1 * BLOCK)
    elif is_transposed(tensor.format, tensor.ori_format):
        data = data.transpose(axis_order(tensor.format, tensor.ori_format))
    return np.array(data[tuple(map(slice, tensor.ori_shape))], order="C")


def _check_format(caller: str, shape: Shape, format: str, ori_format: str) -> None:
    origins = IMAGE_FORMATS if format == "NC1HWC0" else PLAIN_FORMATS
    if format not in PLAIN_FORMATS + BLOCKED_FORMATS:
        fault = f"format is {format!r}; it must be one of {', '.join(PLAIN_FORMATS + BLOCKED_FORMATS)}"
    elif ori_format not in origins:
        fault = f"ori_format is {ori_format!r}; for {format} it must be one of {', '.join(origins)}"
    elif min(shape, default=0) < 0:
        fault = f"the shape {shape} has a negative size"
    elif len(shape) != 4 and (format in IMAGE_FORMATS or ori_format in IMAGE_FORMATS):
        fault = f"{format} from {ori_format} needs 4 dimensions, and the shape is {shape}"
    elif len(shape) < 2 and format == "FRACTAL_NZ":
        fault = f"FRACTAL_NZ needs at least 2 dimensions, and the shape is {shape}"
    else:
        return
    raise ArgumentError(f"{caller}: {fault}")
