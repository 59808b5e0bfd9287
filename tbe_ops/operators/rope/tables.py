"""The usual tables of cosines and sines."""

from typing import Any

import numpy as np

from tbe_ops.core.arrays import float_dtype
from tbe_ops.core.binding import checked, finite
from tbe_ops.core.declarations import Attribute
from tbe_ops.core.errors import ArgumentError


def rope_tables(
    length: int, rotary_dim: int, *, base: float = 10000.0, dtype: Any = "float32"
) -> tuple[np.ndarray, np.ndarray]:
    """cos and sin of position · base^(−2i / rotary_dim), each [length, rotary_dim / 2], rounded from float64."""
    try:
        length = checked(Attribute("length", int, least=0), length)
        rotary_dim = checked(Attribute("rotary_dim", int, least=2), rotary_dim)
        if rotary_dim % 2:
            raise ArgumentError(f"rotary_dim is {rotary_dim}; it must be even")
        if not finite("base", base):
            raise ArgumentError("base is 0; it must be positive")
        dtype = float_dtype(dtype, "dtype")
    except ArgumentError as error:
        raise ArgumentError(f"rope_tables: {error}") from None
    angles = np.outer(np.arange(length), float(base) ** (-np.arange(0, rotary_dim, 2) / rotary_dim))
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)
