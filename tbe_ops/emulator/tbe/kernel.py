"""What `tbe.dsl.build` leaves in `Emulation.kernels`: the graphs, and how real arrays fit them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tbe_ops.core.errors import ArgumentError

Shape = tuple[int, ...]


def dim_variable(axis: int) -> str:
    """CANN's name for the unknown length of a case's axis."""
    return f"_dim_{axis}"


@dataclass(frozen=True)
class Layout:
    """How one case of `classify` views the storage axes, as the entry function described them.

    `axis_groups[i]` lists the storage axes merged into the case's axis i, for every input alike: a shorter input
    counts as having leading 1s. The case serves only shapes in which each storage axis of no group has length 1.
    """

    storage_shape: Shape  # of the full-size inputs; -1 where unknown
    storage_range: tuple[tuple[int, int | None], ...]
    axis_groups: tuple[Shape, ...]
    reduce_axes: Shape  # of the case

    def fits(self, shape: Sequence[int]) -> bool:
        grouped = {axis for group in self.axis_groups for axis in group}
        return len(shape) == len(self.storage_shape) and all(
            low <= dim and (high is None or dim <= high) and (dim == 1 or axis in grouped)
            for axis, (dim, (low, high)) in enumerate(zip(shape, self.storage_range, strict=True))
        )

    def merge(self, shape: Sequence[int]) -> Shape:
        """An input's storage shape as the case sees it."""
        padded = (1,) * (len(self.storage_shape) - len(shape)) + tuple(shape)
        return tuple(math.prod(padded[axis] for axis in group) for group in self.axis_groups)


@dataclass(frozen=True, eq=False)
class Case:
    """One graph of a kernel. Its tensors are Apache TVM's `te.Tensor`."""

    pattern: str
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]
    layout: Layout | None  # None if the entry function did not classify

    @property
    def tensor_list(self) -> tuple[Any, ...]:
        return self.inputs + self.outputs

    def variables(self, shape: Sequence[int]) -> dict[str, int]:
        """The value of each dimension variable, by name, when the full-size inputs have the storage `shape`."""
        merged = self.layout.merge(shape) if self.layout else ()
        return {dim_variable(axis): dim for axis, dim in enumerate(merged)}

    def tensor_shapes(self, shape: Sequence[int]) -> list[Shape]:
        """The shape to give the array of each tensor in `tensor_list`, for the same storage `shape`."""
        values = self.variables(shape)
        return [
            tuple(int(dim.value) if hasattr(dim, "value") else values[dim.name] for dim in tensor.shape)
            for tensor in self.tensor_list
        ]


@dataclass(frozen=True)
class Kernel:
    name: str
    cases: tuple[Case, ...]

    def select(self, shape: Sequence[int]) -> Case:
        """The case that runs when the full-size inputs have the storage `shape`."""
        # Later cases are the special ones, such as that for a last axis of length 1.
        for case in reversed(self.cases):
            if case.layout is None or case.layout.fits(shape):
                return case
        layout = self.cases[0].layout
        assert layout is not None
        raise ArgumentError(
            f"kernel {self.name} was built for the shape {layout.storage_shape} with ranges {layout.storage_range}, "
            f"not for {tuple(shape)}"
        )
