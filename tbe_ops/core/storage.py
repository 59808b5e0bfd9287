"""Where a format stores an array's elements. It is shipped to msopst, so it needs only NumPy and Python 3.8."""

from __future__ import annotations

import numpy as np

BLOCK = 16  # C0, and the side of a fractal
IMAGE_FORMATS = ("NCHW", "NHWC")


def blocks(size: int) -> int:
    return -(-size // BLOCK)


def storage_shape(shape: tuple[int, ...], format: str, ori_format: str) -> tuple[int, ...]:
    if format == "FRACTAL_NZ":
        return (*shape[:-2], blocks(shape[-1]), blocks(shape[-2]), BLOCK, BLOCK)
    if format == "NC1HWC0":
        n, c, h, w = (shape[axis] for axis in axis_order(ori_format, "NCHW"))
        return n, blocks(c), h, w, BLOCK
    if is_transposed(format, ori_format):
        return tuple(shape[axis] for axis in axis_order(ori_format, format))
    return shape


def axis_order(source: str, target: str) -> list[int]:
    """The transposition from one image format to another."""
    return [source.index(axis) for axis in target]


def arrange(array: np.ndarray, format: str, ori_format: str) -> np.ndarray:
    """The storage of `array`, as a new array."""
    stored = storage_shape(array.shape, format, ori_format)
    if format == "NC1HWC0":
        n, c1, h, w, _ = stored
        padded = _padded(array.transpose(axis_order(ori_format, "NCHW")), (n, c1 * BLOCK, h, w))
        return padded.reshape(n, c1, BLOCK, h, w).transpose(0, 1, 3, 4, 2).copy()
    if format == "FRACTAL_NZ":
        *batch, n1, m1, _, _ = stored
        padded = _padded(array, (*batch, m1 * BLOCK, n1 * BLOCK))
        return np.moveaxis(padded.reshape(*batch, m1, BLOCK, n1, BLOCK), -2, -4).copy()
    if is_transposed(format, ori_format):
        return array.transpose(axis_order(ori_format, format)).copy()
    return array.copy()


def is_transposed(format: str, ori_format: str) -> bool:
    return {format, ori_format} == set(IMAGE_FORMATS)


def _padded(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if array.shape == shape:
        return array
    padded = np.zeros(shape, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded
