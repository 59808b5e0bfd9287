"""Where a norm's logical axes lie in storage, and which stored elements are padding."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

from ..common.checks import PLAIN_FORMATS, TensorInfo
from ..common.errors import UnsupportedError
from ..common.shapes import UNKNOWN, sorted_axes

LANES = 16  # C0, M0 and N0
IMAGE_FORMATS = ("NCHW", "NHWC")
BLOCKED_FORMATS = ("NC1HWC0", "FRACTAL_NZ")


class Padding(NamedTuple):
    """A logical axis stored as blocks of 16 lanes, whose last block is only partly filled."""

    block_axis: int
    lane_axis: int
    length: int


class Placement(NamedTuple):
    """What the compute needs to know of a format. All axes here are storage axes."""

    reduce_axes: tuple[int, ...]
    paddings: tuple[Padding, ...]
    row_length: int  # real elements that share one mean, or UNKNOWN

    @property
    def row_paddings(self) -> tuple[Padding, ...]:
        """The paddings that would get into the statistics."""
        return tuple(padding for padding in self.paddings if padding.lane_axis in self.reduce_axes)

    @property
    def padded_axes(self) -> list[int]:
        """The axes that a mask indexes, which `classify` must not merge with their neighbours."""
        return sorted(axis for padding in self.paddings for axis in (padding.block_axis, padding.lane_axis))

    def after_merging(self, reduce_axes: Sequence[int], padded_axes: Sequence[int]) -> Placement:
        """The same placement in the numbering of one of `classify`'s cases."""
        moved = dict(zip(self.padded_axes, padded_axes))
        paddings = tuple(Padding(moved[block], moved[lane], length) for block, lane, length in self.paddings)
        return Placement(tuple(reduce_axes), paddings, self.row_length)


def placement_of(tensor: TensorInfo, axes: Sequence[int]) -> Placement:
    """The placement for normalising `tensor` over the logical `axes`."""
    if "merged_placement" in tensor:  # left by build_norm: `classify` has renumbered the axes
        return tensor["merged_placement"]
    ori_shape = tensor["ori_shape"]
    axes = sorted_axes(axes, "x", ori_shape)
    sources = axis_sources(tensor)
    paddings = tuple(
        Padding(sources.index(source), position, ori_shape[source])
        for position, source in enumerate(sources)
        if source in sources[:position] and ori_shape[source] != UNKNOWN and ori_shape[source] % LANES
    )
    lengths = [ori_shape[axis] for axis in axes]
    return Placement(
        reduce_axes=tuple(position for position, source in enumerate(sources) if source in axes),
        paddings=paddings,
        row_length=UNKNOWN if UNKNOWN in lengths else math.prod(lengths),
    )


def axis_sources(tensor: TensorInfo) -> list[int]:
    """The logical axis behind each storage axis. A blocked axis appears twice: its blocks, then its lanes.

    NC1HWC0 from NCHW gives [0, 1, 2, 3, 1], from NHWC [0, 3, 1, 2, 3]; FRACTAL_NZ of a matrix gives [1, 0, 0, 1].
    """
    stored, original, rank = tensor["format"], tensor["ori_format"], len(tensor["ori_shape"])
    is_image = original in IMAGE_FORMATS and rank == 4
    if stored == "NC1HWC0":
        if not is_image:
            raise UnsupportedError(f"NC1HWC0 needs a 4-D NCHW or NHWC original, got {rank}-D {original}")
        return [original.index(letter) for letter in "NCHWC"]
    if stored == "FRACTAL_NZ":
        if rank < 2:
            raise UnsupportedError(f"FRACTAL_NZ needs an original of 2 or more dimensions, got {rank}")
        *batch, rows, columns = range(rank)
        return [*batch, columns, rows, rows, columns]
    if stored not in PLAIN_FORMATS:
        raise UnsupportedError(f"format {stored} is not one of {', '.join(PLAIN_FORMATS + BLOCKED_FORMATS)}")
    if stored in IMAGE_FORMATS and is_image:
        return [original.index(letter) for letter in stored]
    if stored != original and len(stored) == len(original) == rank and rank > 2:
        raise UnsupportedError(f"format {stored} from {original} is a transposition that the operator does not follow")
    return list(range(rank))


def storage_shape(tensor: TensorInfo) -> list[int]:
    """The shape that the tensor's logical shape takes in its format."""
    sources = axis_sources(tensor)
    shape = []
    for position, source in enumerate(sources):
        length = tensor["ori_shape"][source]
        if source in sources[:position]:
            length = LANES
        elif source in sources[position + 1 :] and length != UNKNOWN:
            length = block_count(length)
        shape.append(length)
    return shape


def parameter_shape(shape: Sequence[int], placement: Placement) -> list[int]:
    """How the kernel views gamma and beta: as x's storage `shape`, with 1 on every axis that is not normalised."""
    return [length if axis in placement.reduce_axes else 1 for axis, length in enumerate(shape)]


def block_count(length: int) -> int:
    return (length + LANES - 1) // LANES
