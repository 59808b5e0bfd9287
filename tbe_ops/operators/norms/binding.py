"""The norms in every storage format, and the view in which one kernel serves every length."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from tbe_ops.core.binding import Arrays, Binding, KernelView, Layout, bind_declared, check_plain
from tbe_ops.core.declarations import Declaration
from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.kernel_spec import Dimension, TensorSpec
from tbe_ops.core.storage import BLOCK, arrange, axis_order, blocks, is_transposed

Size = TypeVar("Size", bound=Dimension)

_FULL_SIZE = ("x", "residual")


def bind(declaration: Declaration, layouts: Sequence[Any], attributes: Mapping[str, Any]) -> Binding:
    declared = bind_declared(declaration, layouts, attributes)
    inputs: dict[str, Layout | None] = dict(zip((each.name for each in declaration.inputs), layouts, strict=True))
    if declaration.is_backward:
        check_plain(**inputs)
        return declared
    x: Layout = layouts[0]
    axes: Any = declared.attributes["axes"]
    residual = inputs.get("residual")
    if residual and not residual.is_stored_like(x):
        raise ArgumentError(f"residual is in {residual.format}; it must be like x, in {x.format} from {x.ori_format}")
    parameters = {name: layout for name, layout in inputs.items() if layout and name not in _FULL_SIZE}
    check_plain(**parameters)

    sizes: dict[str, int] = {}
    view_of = {"NC1HWC0": _five_hd_view, "FRACTAL_NZ": _fractal_view}.get(x.format, _merged_view)
    full, parameter_shape, view_axes = view_of(x, axes, sizes)
    view_inputs = tuple(
        None if layout is None else full if name in _FULL_SIZE else TensorSpec(layout.dtype, parameter_shape)
        for name, layout in inputs.items()
    )
    places = [index for index, name in enumerate(inputs) if name in parameters]
    has_padded_rows = x.format == "FRACTAL_NZ" and x.shape[-2] % BLOCK
    fixed_axes = {*axes, *_blocked_axes(x)[-1:]}  # a chip's masks and 1 / length are constants
    open_axes = [axis for axis in range(len(x.shape)) if axis not in fixed_axes]
    like_x = {name: replace(x, dtype=layout.dtype, shape=_only(x.shape, axes)) for name, layout in parameters.items()}
    runs = _runs([axis in axes for axis in range(len(x.shape))]) if x.is_plain else []
    factors = {name: [(0, axis) for axis in run] for name, run in zip(sizes, runs, strict=False)}
    return replace(
        declared,
        rows=math.prod(size for axis, size in enumerate(x.shape) if axis not in axes),
        view=KernelView(view_inputs, (full,) * len(declaration.outputs), sizes, {"axes": view_axes}, factors),
        open_axes=tuple(open_axes if name in _FULL_SIZE else () for name in inputs),
        alternative_inputs=tuple({**inputs, **like_x}.values()),
        prepare=None if x.is_plain else _parameter_arrangement(x, axes, places),
        finish=functools.partial(_zero_padded_rows, x.shape[-2]) if has_padded_rows else None,
    )


# A view is x's spec, the storage shape of gamma and beta, and the logical axes to normalise. It adds to `sizes`.
View = tuple[TensorSpec, tuple[Dimension, ...], tuple[int, ...]]


def _name(size: int, sizes: dict[str, int]) -> str:
    name = f"size{len(sizes)}"
    sizes[name] = size
    return name


def _runs(roles: Sequence[bool]) -> list[list[int]]:
    """Neighbouring axes that are all normalised, or all not. The odd runs are normalised; the first may be empty."""
    runs = [list(axes) for _, axes in itertools.groupby(range(len(roles)), key=roles.__getitem__)]
    return runs if roles and not roles[0] else [[], *runs]


def _merge(shape: Sequence[int], roles: Sequence[bool], sizes: dict[str, int]) -> tuple[list[Dimension], list[bool]]:
    merged: list[Dimension] = [_name(math.prod(shape[axis] for axis in run), sizes) for run in _runs(roles)]
    return merged, [index % 2 == 1 for index in range(len(merged))]


def _where(roles: Sequence[bool]) -> tuple[int, ...]:
    return tuple(axis for axis, role in enumerate(roles) if role)


def _only(shape: Sequence[Size], axes: Sequence[int]) -> tuple[Size | int, ...]:
    return tuple(size if axis in axes else 1 for axis, size in enumerate(shape))


def _blocked_axes(x: Layout) -> list[int]:
    """The logical axes that are stored in blocks of 16, in the order of their lanes."""
    rank = len(x.shape)
    return {"NC1HWC0": [x.ori_format.find("C")], "FRACTAL_NZ": [rank - 2, rank - 1]}.get(x.format, [])


def _merged_view(x: Layout, axes: tuple[int, ...], sizes: dict[str, int]) -> View:
    order = axis_order(x.ori_format, x.format) if is_transposed(x.format, x.ori_format) else range(len(x.shape))
    shape, roles = _merge(x.storage_shape, [axis in axes for axis in order], sizes)
    return TensorSpec(x.dtype, tuple(shape)), _only(shape, _where(roles)), _where(roles)


def _five_hd_view(x: Layout, axes: tuple[int, ...], sizes: dict[str, int]) -> View:
    order = axis_order(x.ori_format, "NCHW")
    n, c, h, w = (x.shape[axis] for axis in order)
    roles = [axis in axes for axis in order]
    if roles[2] == roles[3]:
        h, w = 1, h * w
    batch, height, width = (_name(size, sizes) for size in (n, h, w))
    shape = (batch, blocks(c), height, width, BLOCK)
    spec = TensorSpec(x.dtype, shape, "NC1HWC0", (batch, c, height, width), "NCHW")
    return spec, _only(shape, _where([*roles, roles[1]])), _where(roles)


def _fractal_view(x: Layout, axes: tuple[int, ...], sizes: dict[str, int]) -> View:
    *batch_roles, over_rows, over_columns = (axis in axes for axis in range(len(x.shape)))
    batch, batch_roles = _merge(x.shape[:-2], batch_roles, sizes)
    rows, columns = x.shape[-2:]
    row_blocks = blocks(rows) if over_rows else _name(blocks(rows), sizes)
    shape = (*batch, blocks(columns), row_blocks, BLOCK, BLOCK)
    spec = TensorSpec(x.dtype, shape, "FRACTAL_NZ", (*batch, rows if over_rows else "rows", columns))
    storage_roles = [*batch_roles, over_columns, over_rows, over_rows, over_columns]
    return spec, _only(shape, _where(storage_roles)), _where([*batch_roles, over_rows, over_columns])


def _parameter_arrangement(x: Layout, axes: tuple[int, ...], places: list[int]) -> Callable[[Arrays], Arrays] | None:
    """Lays gamma and beta out in x's format, with size 1 on the storage axes that are not normalised."""
    shape = _only(x.shape, axes)
    lanes = (..., *(slice(None if axis in axes else 1) for axis in _blocked_axes(x)))

    def arranged(parameter: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(arrange(parameter.reshape(shape), x.format, x.ori_format)[lanes])

    # With one axis, the order is right already, and at most the padding is missing.
    if len(axes) == 1 and not (axes[0] in _blocked_axes(x) and x.shape[axes[0]] % BLOCK):
        return None
    return lambda inputs: tuple(arranged(array) if place in places else array for place, array in enumerate(inputs))


def _zero_padded_rows(rows: int, results: Arrays) -> None:
    """The kernel serves every row count, so it cannot know which rows are padding."""
    for result in results:
        result[..., -1, rows % BLOCK :, :] = 0
