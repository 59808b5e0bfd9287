"""A product's weight, laid out once in the order in which the kernels read it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tbe_ops.core.arrays import FLOAT_DTYPES, aligned, as_array
from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.formats import Tensor, to_format, to_nd


@dataclass(frozen=True, eq=False)
class PackedWeight(Tensor):
    """A read-only [K, N] in FRACTAL_NZ: strips of 16 columns, which suit a CPU's registers as well as a Cube."""

    was_transposed: bool = False  # so a call may still say `transpose_w=True`

    def __post_init__(self) -> None:
        super().__post_init__()
        data = aligned(self.data, self.data.dtype.newbyteorder("="))
        data.flags.writeable = data.base.flags.writeable = False  # type: ignore[union-attr]
        object.__setattr__(self, "data", data)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, too, is read-only and starts on a cache line."""
        return PackedWeight, (self.data, self.format, self.ori_shape, self.ori_format, self.was_transposed)


def pack_weight(w: Any, *, transpose_w: bool = False) -> Tensor:
    """A read-only copy of w, which `gelu_matmul` and `gated_matmul` take in its place and need not rearrange.

    w is [K, N], or [N, K] with `transpose_w`. The copy is [K, N] either way. Later changes to w do not reach it.
    """
    if isinstance(w, PackedWeight):
        raise ArgumentError("pack_weight: w is packed already")
    if not isinstance(transpose_w, bool | np.bool_):
        raise ArgumentError(f"pack_weight: transpose_w is {transpose_w!r}; it must be True or False")
    try:
        matrix = to_nd(w) if isinstance(w, Tensor) else as_array(w, "w")
    except ArgumentError as error:
        raise ArgumentError(f"pack_weight: {error}") from None
    if matrix.ndim != 2:
        raise ArgumentError(f"pack_weight: w has shape {matrix.shape}; it must be a matrix")
    if matrix.dtype.name not in FLOAT_DTYPES:
        raise ArgumentError(f"pack_weight: w is {matrix.dtype.name}; it must be one of {', '.join(FLOAT_DTYPES)}")
    strips = to_format(matrix.T if transpose_w else matrix, "FRACTAL_NZ")
    return PackedWeight(strips.data, strips.format, strips.ori_shape, was_transposed=bool(transpose_w))
