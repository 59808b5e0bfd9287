"""Matching arrays with a DSL kernel: which of its variants runs, and with which sizes."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tbe_ops.core.errors import ArgumentError
from tbe_ops.emulator.apache_tvm import tirx
from tbe_ops.emulator.tbe.graph import REDUCE, kind_of, walk
from tbe_ops.emulator.tbe.kernel import AxisMap, DslKernel, Shape, Variant, padded, shape_of, within


@dataclass(frozen=True)
class ArgumentFit:
    variant: Variant
    sizes: dict[str, int]
    inputs: tuple[np.ndarray | None, ...]  # dense; None for one that the graph never reads
    output_shapes: tuple[Shape, ...]


def match(kernel: DslKernel, arrays: Sequence[np.ndarray], *, storage_checked: bool = False) -> ArgumentFit:
    """With `storage_checked`, a declaration vouches for the shapes, and an array need only be big enough."""
    general = kernel.variants[0]
    _check_arguments(kernel, general, arrays)
    read = set(walk(general.outputs))
    used = {index: array for index, array in enumerate(arrays) if general.inputs[index] in read}
    variant, axis_map = general, general.axis_map
    full: Shape = ()
    if axis_map is None:
        sizes = _sizes_by_position(general, used)
    else:
        full = _full_shape(kernel.name, general, axis_map, used)
        variant = kernel.select(full)
        if axis_map.input_ranges:
            variant = general
            used = _stretched(kernel.name, general, axis_map, full, used)
        axis_map, sizes = variant.axis_map, variant.variables(full)

    for index, array in used.items():
        tensor = variant.inputs[index]
        shape = shape_of(tensor, sizes)
        shape = axis_map.unmerge(shape, full) if axis_map else shape
        if not (array.size >= math.prod(shape) if storage_checked else is_regrouping(array.shape, shape)):
            raise ArgumentError(
                f"kernel {kernel.name} takes input {index} ({tensor.op.name}) with the shape {shape}, got {array.shape}"
            )
    shapes = [shape_of(tensor, sizes) for tensor in variant.outputs]
    if axis_map:
        shapes = [axis_map.unmerge(shape, full) for shape in shapes]
    else:
        shapes = [_as_given(variant, shape, sizes, used) for shape in shapes]
    dense = tuple(np.require(used[i], requirements=["C", "A"]) if i in used else None for i in range(len(arrays)))
    return ArgumentFit(variant, sizes, dense, tuple(shapes))


def is_regrouping(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether one shape comes from the other by merging neighbouring axes, as entry functions often do."""
    if len(a) == len(b):
        return tuple(a) == tuple(b)  # a column is not a row
    cuts_a, cuts_b = (set(itertools.accumulate(shape, operator.mul, initial=1)) for shape in (a, b))
    return math.prod(a) == math.prod(b) and (cuts_a <= cuts_b or cuts_b <= cuts_a)


def _check_arguments(kernel: DslKernel, variant: Variant, arrays: Sequence[Any]) -> None:
    if kernel.tiling_variables:
        names = ", ".join(kernel.tiling_variables)
        raise ArgumentError(f"kernel {kernel.name} needs {names} from its tiling code; build it for fixed shapes")
    if len(arrays) != len(variant.inputs):
        names = ", ".join(str(tensor.op.name) for tensor in variant.inputs)
        raise ArgumentError(f"kernel {kernel.name} takes {len(variant.inputs)} inputs ({names}), got {len(arrays)}")
    for index, (tensor, array) in enumerate(zip(variant.inputs, arrays, strict=True)):
        given = str(array.dtype) if isinstance(array, np.ndarray) else type(array).__name__
        # Operators declare a bool tensor as int8.
        if not isinstance(array, np.ndarray) or (given, str(tensor.dtype)) not in ((given, given), ("bool", "int8")):
            raise ArgumentError(
                f"kernel {kernel.name} takes input {index} ({tensor.op.name}) "
                f"as an array of {tensor.dtype}, got {given}"
            )


def _sizes_by_position(variant: Variant, arrays: dict[int, np.ndarray]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for index, array in arrays.items():
        dims = list(variant.inputs[index].shape)
        for dim, length in zip(dims, array.shape if len(dims) == array.ndim else (), strict=False):
            if isinstance(dim, tirx.Var):
                sizes.setdefault(dim.name, length)
    return sizes


def _full_shape(name: str, variant: Variant, axis_map: AxisMap, arrays: dict[int, np.ndarray]) -> Shape:
    """That of an input that is not broadcast, or else the one to which all are."""
    rank = len(axis_map.storage_shape)
    if -1 not in axis_map.storage_shape:
        return axis_map.storage_shape
    units = [all(axis_map.storage_shape[axis] == 1 for axis in group) for group in axis_map.axis_groups]
    for index, array in arrays.items():
        ones = [getattr(dim, "value", None) == 1 for dim in variant.inputs[index].shape]
        if not axis_map.input_ranges and len(ones) == len(units) and all(map(operator.le, ones, units)):
            return padded(array.shape, rank)
    shapes = [array.shape for array in arrays.values()]
    try:
        return padded(np.broadcast_shapes(*shapes), rank)
    except ValueError:
        raise ArgumentError(f"kernel {name} cannot broadcast the shapes {shapes} to one") from None


def _stretched(
    name: str, variant: Variant, axis_map: AxisMap, full: Shape, arrays: dict[int, np.ndarray]
) -> dict[int, np.ndarray]:
    """An unknown length that turns out to be 1 is stretched here, so that the general variant serves every shape."""
    stretched = {}
    for (index, array), ranges in zip(arrays.items(), axis_map.input_ranges, strict=False):
        if not within(padded(array.shape, len(full)), ranges):
            raise ArgumentError(f"kernel {name} takes input {index} within the ranges {ranges}, got {array.shape}")
        shape = axis_map.unmerge(shape_of(variant.inputs[index], variant.variables(full)), full)
        stretched[index] = np.broadcast_to(array, np.broadcast_shapes(array.shape, shape))
    return arrays | stretched


def _as_given(variant: Variant, shape: Shape, sizes: dict[str, int], arrays: dict[int, np.ndarray]) -> Shape:
    """An output's shape, with the axes that the entry function merged in the inputs apart again."""
    alike = [array.shape for index, array in arrays.items() if shape_of(variant.inputs[index], sizes) == shape]
    if REDUCE not in map(kind_of, walk(variant.outputs)):
        rank = max((array.ndim for array in arrays.values()), default=0)
        columns = zip(*(padded(array.shape, rank) for array in arrays.values()), strict=True)
        alike.insert(0, tuple(map(max, columns)))
    return next((given for given in alike if is_regrouping(given, shape)), shape)
