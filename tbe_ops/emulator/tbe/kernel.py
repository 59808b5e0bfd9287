"""What `tbe.dsl.build` leaves in `Emulation.kernels`: one graph for each variant that `classify` asked for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tbe_ops.core.errors import ArgumentError

Shape = tuple[int, ...]
Bounds = tuple[int, int | None]


def dim_variable(axis: int) -> str:
    """The name of the unknown length of a variant's axis."""
    return f"_dim_{axis}"


def padded(shape: Sequence[int], rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + tuple(shape)


def within(shape: Sequence[int], ranges: Sequence[Bounds]) -> bool:
    return len(shape) == len(ranges) and all(
        low <= dim and (high is None or dim <= high) for dim, (low, high) in zip(shape, ranges, strict=True)
    )


@dataclass(frozen=True)
class AxisMap:
    """How one variant views the storage axes, as the entry function described them to `classify`.

    `axis_groups[i]` lists the storage axes merged into the variant's axis i, for every input alike: a shorter input
    counts as having leading 1s. The variant serves only shapes in which each storage axis of no group has length 1.
    """

    storage_shape: Shape  # the full one, to which the inputs are broadcast; -1 where unknown
    storage_range: tuple[Bounds, ...]
    axis_groups: tuple[Shape, ...]
    reduce_axes: Shape = ()  # of the variant
    reduced_storage_axes: Shape = ()
    # Only if an unknown length may turn out to be 1 and be stretched: the range of each input.
    input_ranges: tuple[tuple[Bounds, ...], ...] = ()

    def fits(self, shape: Sequence[int]) -> bool:
        grouped = {axis for group in self.axis_groups for axis in group}
        return within(shape, self.storage_range) and all(dim == 1 or a in grouped for a, dim in enumerate(shape))

    def merge(self, shape: Sequence[int]) -> Shape:
        """An input's storage shape as the variant sees it."""
        dims = padded(shape, len(self.storage_shape))
        return tuple(math.prod(dims[axis] for axis in group) for group in self.axis_groups)

    def unmerge(self, merged: Shape, full: Shape) -> Shape:
        """The storage shape of a tensor of the variant, given the `full` one."""
        if len(merged) == len(self.axis_groups):
            ones = {axis for dim, group in zip(merged, self.axis_groups, strict=True) if dim == 1 for axis in group}
            shape = tuple(1 if axis in ones else dim for axis, dim in enumerate(full))
        else:
            shape = tuple(dim for axis, dim in enumerate(full) if axis not in self.reduced_storage_axes)
        return shape if math.prod(shape) == math.prod(merged) else merged


@dataclass(frozen=True, eq=False)
class Variant:
    """One graph of a kernel. Its tensors are Apache TVM's `te.Tensor`."""

    pattern: str
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]
    axis_map: AxisMap | None  # None if the entry function did not classify

    @property
    def tensor_list(self) -> tuple[Any, ...]:
        return self.inputs + self.outputs

    def variables(self, shape: Sequence[int]) -> dict[str, int]:
        """The value of each dimension variable, by name, when the full storage shape is `shape`."""
        merged = self.axis_map.merge(shape) if self.axis_map else ()
        return {dim_variable(axis): dim for axis, dim in enumerate(merged)}

    def tensor_shapes(self, shape: Sequence[int]) -> list[Shape]:
        """The shape to give the array of each tensor in `tensor_list`, for the same storage `shape`."""
        values = self.variables(shape)
        return [shape_of(tensor, values) for tensor in self.tensor_list]


def shape_of(tensor: Any, values: dict[str, int]) -> Shape:
    """The shape of a `te.Tensor` whose variables have `values`."""
    dims = [int(dim.value) if hasattr(dim, "value") else values.get(getattr(dim, "name", "")) for dim in tensor.shape]
    if None in dims:
        raise ArgumentError(f"the inputs do not tell the shape {tensor.shape} of {tensor.op.name}")
    return tuple(dim for dim in dims if dim is not None)


@dataclass(frozen=True)
class DslKernel:
    name: str
    variants: tuple[Variant, ...]  # the general one first, then special ones such as that for a last axis of length 1
    tiling_variables: tuple[str, ...] = ()  # declared with `tbe.dsl.var`

    def select(self, shape: Sequence[int]) -> Variant:
        """The variant that runs when the full storage shape is `shape`."""
        for variant in reversed(self.variants):
            if variant.axis_map is None or variant.axis_map.fits(shape):
                return variant
        axis_map = self.variants[0].axis_map
        assert axis_map is not None
        raise ArgumentError(
            f"kernel {self.name} was built for the shape {axis_map.storage_shape} with ranges "
            f"{axis_map.storage_range}, not for {tuple(shape)}"
        )
