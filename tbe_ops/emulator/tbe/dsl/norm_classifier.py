"""`tbe.dsl.classify` for norms: merge neighbouring axes of one role, and list the variants to compile."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from tbe_ops.emulator.tbe.common.op_context import operator_state
from tbe_ops.emulator.tbe.kernel import AxisMap, Bounds
from tbe_ops.emulator.tbe.refusal import not_emulated, refusal

_FULL = 0  # the shape class of the inputs that need no broadcast
_MAX_CLASSES = 4
_BOUND_LIMIT = 2**31 - 1
_PARAMETERS = (
    "input_shape_type",
    "same_input_shape_group",
    "compile_broadcast_axes",
    "disable_fuse_axes",
    "disable_optimization",
)
_DEFAULTS = {
    "reduce_axes_type": "assigned",
    "ignore_fractal_format": True,
    "runtime_broadcast_axes": {},
    "broadcast_axes_type": {},
}


@dataclass(frozen=True)
class _Axis:
    """An axis of a variant."""

    storage_axes: tuple[int, ...]
    length: int  # -1 if unknown
    bounds: Bounds
    reduced: bool
    stretched: bool  # whether the smaller inputs are broadcast along it


def classify_norm(ins: Sequence[Any], extra_params: dict[str, Any] | None) -> list[list[Any]]:
    """Each variant is a new dict per input, then the reduce axes. `ins` has the same form."""
    state = operator_state("classify")
    params = _check_parameters(extra_params)
    if len(ins) < 2 or not all(isinstance(item, Mapping) for item in ins[:-1]):
        raise refusal("classify takes a dict for each input, then the reduce axes")
    *inputs, reduce_axes = ins
    classes = _shape_classes(len(inputs), params)
    storage = _storage_axes(inputs, classes, reduce_axes, params)
    kept_apart = axis_set(params.get("disable_fuse_axes", ()), len(storage), "disable_fuse_axes", negative=False)

    if params.get("disable_optimization"):
        views = [storage]
    elif kept_apart:
        views = [_merge(storage, kept_apart)]
    else:
        views = _with_unit_last_axis(_merge(storage, kept_apart))

    variants = []
    state.axis_maps = {}
    for axes in views:
        pattern = _norm_pattern(axes, has_broadcast=any(classes))
        if pattern not in state.axis_maps:
            reduced = [i for i, axis in enumerate(axes) if axis.reduced]
            variants.append([*(_describe(axes, kind, pattern) for kind in classes), reduced])
            state.axis_maps[pattern] = AxisMap(
                storage_shape=tuple(axis.length for axis in storage),
                storage_range=tuple(axis.bounds for axis in storage),
                axis_groups=tuple(axis.storage_axes for axis in axes),
                reduce_axes=tuple(reduced),
                reduced_storage_axes=tuple(i for i, axis in enumerate(storage) if axis.reduced),
            )
    if kept_apart:
        # CANN answers in the caller's dict: the same axes, renumbered, once for each variant.
        params["disable_fuse_axes"] = [
            [i for i, axis in enumerate(axes) if kept_apart.intersection(axis.storage_axes)] for axes in views
        ]
    return variants


def _check_parameters(params: dict[str, Any] | None) -> dict[str, Any]:
    if params is None:
        return {}
    if not isinstance(params, dict):
        raise refusal(f"classify: extra_params must be a dict or None, got {type(params).__name__}")
    for key, value in params.items():
        if key not in _PARAMETERS and (key not in _DEFAULTS or value != _DEFAULTS[key]):
            raise not_emulated(f"classify with {key}={value!r}")
    return params


def axis_set(axes: Any, rank: int, name: str, negative: bool = True) -> set[int]:
    lowest = -rank if negative else 0
    if not isinstance(axes, list | tuple) or not all(isinstance(a, int) and lowest <= a < rank for a in axes):
        raise refusal(f"classify: {name} must be a list of ints from {lowest} to {rank - 1}, got {axes!r}")
    return {axis % rank for axis in axes}


def _shape_classes(count: int, params: Mapping[str, Any]) -> list[int]:
    """A number for each input, equal for inputs of one shape: groups first, then lone broadcast inputs."""
    types = params.get("input_shape_type", [_FULL] * count)
    if not isinstance(types, list | tuple) or len(types) != count or not set(types) <= {0, 1}:
        raise refusal(f"classify: input_shape_type needs a 0 or a 1 for each of {count} inputs, got {types!r}")
    if _FULL not in types:
        raise not_emulated("a norm with no input of the full shape")
    declared = params.get("same_input_shape_group", [[]])
    if not isinstance(declared, list | tuple) or not declared:
        raise refusal(f"classify: same_input_shape_group must be a list of lists, got {declared!r}")
    groups = [axis_set(group, count, "each same_input_shape_group", negative=False) for group in declared]
    groups = [group for group in groups if group and all(types[i] for i in group)]
    grouped = [i for group in groups for i in group]
    if len(set(grouped)) != len(grouped):
        raise refusal(f"classify: the groups of same_input_shape_group overlap: {declared!r}")
    groups += [{i} for i in range(count) if types[i] and i not in grouped]
    if len(groups) >= _MAX_CLASSES:
        raise refusal(f"classify: a norm takes at most {_MAX_CLASSES} classes of shape; use same_input_shape_group")
    numbers = {i: number for number, group in enumerate(groups, 1) for i in group}
    return [numbers.get(i, _FULL) for i in range(count)]


def _common_bounds(inputs: Sequence[Mapping[str, Any]], rank: int) -> list[Bounds]:
    """The least and greatest length of each axis of inputs that share a shape."""
    columns: list[list[Bounds]] = [[] for _ in range(rank)]
    for item in inputs:
        shape = [1] * (rank - len(item["shape"])) + list(item["shape"])
        ranges = item.get("range") or [(1, None)] * len(item["shape"])
        if len(ranges) != len(item["shape"]) or (-1 in shape and len(ranges) < rank and not item.get("range")):
            raise refusal(
                f"classify: the shape {item['shape']} needs a range for each dimension, got {item.get('range')}"
            )
        for column, dim, bounds in zip(columns, shape, [(1, 1)] * (rank - len(ranges)) + list(ranges), strict=True):
            column.append(bounds if dim == -1 else (dim, dim))
    common: list[Bounds] = []
    for column in columns:
        low = max(bounds[0] for bounds in column)
        high = min((bounds[1] for bounds in column if bounds[1] is not None), default=None)
        if high is not None and high < low:
            raise refusal(f"classify: inputs of one class differ in shape: {[item['shape'] for item in inputs]}")
        common.append((low, None if high is None or (high != low and high > _BOUND_LIMIT) else high))
    return common


def _storage_axes(
    inputs: Sequence[Mapping[str, Any]], classes: Sequence[int], reduce_axes: Any, params: Mapping[str, Any]
) -> list[_Axis]:
    if any(-2 in item["shape"] for item in inputs):
        raise not_emulated("classify for an unknown rank")
    rank = max(len(item["shape"]) for item in inputs)
    reduced = axis_set(reduce_axes, rank, "the reduce axes")
    if not reduced:
        raise refusal("classify: a norm needs at least one reduce axis")
    declared = params.get("compile_broadcast_axes", {})
    if not isinstance(declared, dict):
        raise refusal(f"classify: compile_broadcast_axes must map input indices to axes, got {declared!r}")

    members = {kind: [i for i, other in enumerate(classes) if other == kind] for kind in classes}
    full = _common_bounds([inputs[i] for i in members.pop(_FULL)], rank)
    stretched = {}
    for kind, indices in members.items():
        own = _common_bounds([inputs[i] for i in indices], rank)
        named = [axis_set(declared.get(i, ()), rank, "compile_broadcast_axes") for i in indices]
        # The declared axes count only if the shape leaves some doubt about which lengths are 1.
        if all(bounds == (1, 1) or bounds[0] > 1 or bounds[0] == bounds[1] for bounds in own):
            stretched[kind] = {axis for axis in range(rank) if own[axis] == (1, 1)}
        else:
            stretched[kind] = set().union(*named)
        for axis, ((low, high), (full_low, full_high)) in enumerate(zip(own, full, strict=True)):
            if axis not in stretched[kind] and low == high and full_low == full_high != low:
                raise refusal(
                    f"classify: input {indices[0]} has length {low} on axis {axis}, but the full shape has {full_low}"
                )
    shared = set().union(*stretched.values())
    if any(axes != shared for axes in stretched.values()):
        raise not_emulated("a norm whose inputs are broadcast along different axes")
    return [
        _Axis(
            storage_axes=(axis,),
            length=low if low == high else -1,
            bounds=(low, high),
            reduced=axis in reduced,
            stretched=axis in shared,
        )
        for axis, (low, high) in enumerate(full)
    ]


def _merge(storage: Sequence[_Axis], kept_apart: set[int]) -> list[_Axis]:
    def role(axis: _Axis) -> object:
        return axis.storage_axes if kept_apart.intersection(axis.storage_axes) else (axis.reduced, axis.stretched)

    merged = []
    for _, run in groupby(storage, role):
        axis, *rest = run
        for other in rest:
            (low, high), (other_low, other_high) = axis.bounds, other.bounds
            axis = replace(
                axis,
                storage_axes=axis.storage_axes + other.storage_axes,
                length=-1 if -1 in (axis.length, other.length) else axis.length * other.length,
                bounds=(
                    min(low * other_low, _BOUND_LIMIT),
                    None if high is None or other_high is None else min(high * other_high, _BOUND_LIMIT),
                ),
            )
        merged.append(axis)
    return merged


def _with_unit_last_axis(axes: list[_Axis]) -> list[list[_Axis]]:
    """A last axis that may have length 1 gets a variant without it, and only that variant if it must."""
    *rest, last = axes
    if not rest or last.length > 1 or last.bounds[0] > 1:
        return [axes]
    if not any(axis.reduced for axis in rest):
        stretched = any(axis.stretched for axis in axes)
        rest.insert(0, _Axis((), 1, (1, 1), reduced=True, stretched=stretched))
    return [rest] if last.length == 1 else [axes, rest]


def _norm_pattern(axes: Sequence[_Axis], has_broadcast: bool) -> int:
    """The key by which CANN's tiling finds a variant."""

    def key(marked: Sequence[bool]) -> int:
        return sum((2 if mark else 1) << position for position, mark in enumerate(reversed(marked)))

    broadcast_key = key([axis.stretched for axis in axes]) if has_broadcast else 0
    return 1000 * key([axis.reduced for axis in axes]) + broadcast_key


def _describe(axes: Sequence[_Axis], kind: int, pattern: int) -> dict[str, Any]:
    stretched = [i for i, axis in enumerate(axes) if axis.stretched and kind != _FULL]
    return {
        "shape": [1 if i in stretched else axis.length for i, axis in enumerate(axes)],
        "range": [(1, 1) if i in stretched else axis.bounds for i, axis in enumerate(axes)],
        "mode": "common" if kind == _FULL else "broadcast_axis_known",
        "input_type": kind,
        "broadcast_axis": None if kind == _FULL else stretched,
        "norm_pattern": pattern,
    }
