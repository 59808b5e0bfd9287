"""`tbe.dsl.classify`: merge neighbouring axes that play one role, and list the variants to compile.

For fixed shapes the answer is CANN's. For unknown ones CANN lists more variants, among which its tiling picks the
fastest; here the first serves every shape.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from tbe_ops.emulator.tbe.common.op_context import operator_state, variant_key
from tbe_ops.emulator.tbe.dsl.norm_classifier import axis_set, classify_norm
from tbe_ops.emulator.tbe.kernel import AxisMap, Bounds, Shape
from tbe_ops.emulator.tbe.refusal import not_emulated, refusal

Descriptor = Mapping[str, Any]
Variants = list[tuple[AxisMap, list[Any]]]

_ONE = (1, 1)


@dataclass(frozen=True)
class _Inputs:
    """The range of each storage axis of each input, at one rank, and of the full shape."""

    ranges: tuple[tuple[Bounds, ...], ...]
    full: tuple[Bounds, ...]

    @property
    def is_fixed(self) -> bool:
        return all(low == high for ranges in self.ranges for low, high in ranges)

    def stretched(self, axis: int) -> tuple[bool, ...]:
        return tuple(ranges[axis] == _ONE != self.full[axis] for ranges in self.ranges)

    def groups(self, reduced: Sequence[int] = ()) -> list[Shape]:
        axes = [axis for axis, bounds in enumerate(self.full) if bounds != _ONE]
        return [tuple(run) for _, run in groupby(axes, lambda axis: (axis in reduced, self.stretched(axis)))]

    def axis_map(self, groups: Sequence[Shape], **fields: Any) -> AxisMap:
        return AxisMap(tuple(low if low == high else -1 for low, high in self.full), self.full, tuple(groups), **fields)

    def describe(self, index: int, groups: Sequence[Shape], **entries: Any) -> dict[str, Any]:
        own = [_ONE if self.stretched(axis)[index] else bounds for axis, bounds in enumerate(self.full)]
        ranges = [_product([own[axis] for axis in group]) for group in groups]
        return {"shape": [low if low == high else -1 for low, high in ranges], "range": ranges, **entries}


def _product(ranges: Sequence[Bounds]) -> Bounds:
    highs = [high for _, high in ranges if high is not None]
    return math.prod(low for low, _ in ranges), math.prod(highs) if len(highs) == len(ranges) else None


def _read(inputs: Sequence[Descriptor], *, unknown_may_stretch: bool = False) -> _Inputs:
    if not inputs or not all(isinstance(item, Mapping) and "shape" in item for item in inputs):
        raise refusal("classify takes a dict with a shape for each input")
    shapes = [list(item["shape"]) for item in inputs]
    if any(-2 in shape or 0 in shape for shape in shapes):
        raise not_emulated("classify for an unknown rank or an empty tensor")
    rank = max(1, *map(len, shapes))
    ranges = []
    for shape, item in zip(shapes, inputs, strict=True):
        declared = item.get("range") if -1 in shape else [_ONE] * len(shape)
        if declared is None or len(declared) != len(shape):
            raise refusal(f"classify: the shape {shape} needs a range for each dimension, got {declared}")
        own = [
            (max(low, 1), high) if dim == -1 else (dim, dim) for dim, (low, high) in zip(shape, declared, strict=True)
        ]
        ranges.append((_ONE,) * (rank - len(shape)) + tuple(own))
    full = []
    for column in zip(*ranges, strict=True):
        lengths = [bounds for bounds in column if bounds != _ONE] or [_ONE]
        binding = [bounds for bounds in lengths if bounds[0] > 1 or not unknown_may_stretch]
        highs = [high for _, high in binding or lengths if high is not None]
        low = max(low for low, _ in lengths)
        high = min(highs, default=None) if binding else max(highs) if len(highs) == len(lengths) else None
        if high is not None and high < low:
            raise refusal(f"classify: the shapes {shapes} do not broadcast to one")
        full.append((low, high))
    return _Inputs(tuple(ranges), tuple(full))


def _elewise(ins: Sequence[Any], params: Mapping[str, Any]) -> Variants:
    inputs = _read(ins)
    if any(len({inputs.stretched(group[0])[i] for group in inputs.groups()}) > 1 for i in range(len(ins))):
        raise refusal("classify in mode 'elewise' takes inputs of one shape; use mode 'broadcast'")
    return _side_by_side(inputs, params)


def _side_by_side(inputs: _Inputs, params: Mapping[str, Any], **fields: Any) -> Variants:
    axes = range(len(inputs.full))
    groups = [(axis,) for axis in axes] if params.get("disable_optimization") else inputs.groups() or [()]
    mode = "const" if inputs.is_fixed else "all_fuse" if len(groups) == 1 else "special"
    described = [inputs.describe(index, groups, mode=mode) for index in range(len(inputs.ranges))]
    return [(inputs.axis_map(groups, **fields), described)]


def _broadcast(ins: Sequence[Any], params: Mapping[str, Any]) -> Variants:
    inputs = _read(ins, unknown_may_stretch=True)
    variants = _side_by_side(inputs, params, input_ranges=() if inputs.is_fixed else inputs.ranges)
    # The variants in which one input's unknown lengths are 1 never run. They refuse a compute that omits `broadcast`.
    for index, own in enumerate(inputs.ranges):
        others = inputs.ranges[:index] + inputs.ranges[index + 1 :]
        shrunk = tuple(
            _ONE if bounds[0] == 1 and any(other[axis] != _ONE for other in others) else bounds
            for axis, bounds in enumerate(own)
        )
        if shrunk != own:
            variants += _side_by_side(_Inputs((*others[:index], shrunk, *others[index:]), inputs.full), params)
    return variants


def _reduce(ins: Sequence[Any], params: Mapping[str, Any]) -> Variants:
    if not isinstance(params.get("keepdims"), bool):
        raise refusal("classify in mode 'reduce' needs extra_params with keepdims, True or False")
    roles = [item.get("rel_pos_to_reduce", "before") if isinstance(item, Mapping) else None for item in ins]
    if roles.count("axis") != 1 or None in roles:
        raise refusal("classify in mode 'reduce' takes dicts, of which one has rel_pos_to_reduce='axis'")
    position = roles.index("axis")
    if "after" in roles or ins[position].get("value") is None:
        raise not_emulated("classify in mode 'reduce' with an input of reduced shape, or axes that come at run time")
    inputs = _read([*ins[:position], *ins[position + 1 :]])
    if any(any(inputs.stretched(axis)) for axis in range(len(inputs.full))):
        raise refusal("classify in mode 'reduce' takes inputs of one shape")
    reduced = sorted(axis_set(ins[position]["value"], len(inputs.full), "the reduce axes"))
    groups = inputs.groups(reduced)
    axes = [index for index, group in enumerate(groups) if group[0] in reduced]
    if not axes:
        groups, axes = [(), *(groups or [()])], [0]
    elif axes[0] == 0:  # CANN's variants begin with an axis that is kept
        groups, axes = [(), *groups], [axis + 1 for axis in axes]
    mode = "const" if inputs.is_fixed else "special"
    described = [inputs.describe(i, groups, mode=mode, rel_pos_to_reduce="before") for i in range(len(ins) - 1)]
    if not inputs.is_fixed:  # CANN forgets the lengths that it knew
        shape = [1 if axis == 0 and axes == [0] else -1 for axis in range(len(groups))]
        for item in described:
            item.update(shape=list(shape), range=[_ONE if dim == 1 else (1, None) for dim in shape])
    described.insert(position, {"shape": [len(axes)], "value": axes, "rel_pos_to_reduce": "axis"})
    return [(inputs.axis_map(groups, reduce_axes=tuple(axes), reduced_storage_axes=tuple(reduced)), described)]


def _tuple_reduce(ins: Sequence[Any], params: Mapping[str, Any]) -> Variants:
    inputs = _read(ins[:-1])
    rank = len(inputs.full)
    reduced = sorted(axis_set(ins[-1], rank, "the reduce axes"))
    for index in range(len(inputs.ranges)):
        declared = axis_set(params.get("compile_broadcast_axis", {}).get(index, ()), rank, "compile_broadcast_axis")
        if declared != {axis for axis in range(rank) if inputs.stretched(axis)[index]}:
            raise refusal(f"classify: compile_broadcast_axis must list the axes along which input {index} is stretched")
    groups = inputs.groups(reduced)
    axes = [index for index, group in enumerate(groups) if group[0] in reduced]
    if len(axes) == len(groups):  # CANN's variants keep at least one axis, and reduce at least one
        groups, axes = [(), *(groups or [()])], list(range(1, max(len(groups), 1) + 1))
    elif not axes:
        groups, axes = [(), *groups], [0]
    described = [
        inputs.describe(index, groups, **{key: item[key] for key in ("dtype", "format") if key in item})
        for index, item in enumerate(ins[:-1])
    ]
    return [(inputs.axis_map(groups, reduce_axes=tuple(axes), reduced_storage_axes=tuple(reduced)), [*described, axes])]


# For each mode, its classifier and the extra parameters that it takes.
_MODES = {
    "elewise": (_elewise, ("disable_optimization",)),
    "broadcast": (_broadcast, ("disable_optimization",)),
    "reduce": (_reduce, ("keepdims",)),
    "tuple_reduce": (_tuple_reduce, ("compile_broadcast_axis",)),
}


def classify(ins: Sequence[Any], mode: str, extra_params: dict[str, Any] | None = None) -> list[list[Any]]:
    """Each variant has the form of `ins`, with merged shapes and renumbered axes."""
    state = operator_state("classify")
    if mode not in (*_MODES, "norm"):
        raise not_emulated(f"classify in mode {mode!r}, only in {', '.join(_MODES)} and norm")
    state.classify_mode = mode
    if mode == "norm":
        return classify_norm(ins, extra_params)
    if not isinstance(ins, list | tuple) or not isinstance(extra_params, dict | None):
        raise refusal("classify takes a list of inputs, and a dict or None as extra_params")
    classifier, parameters = _MODES[mode]
    for key, value in (extra_params or {}).items():
        if key not in parameters and (key, value) != ("ignore_fractal_format", True):
            raise not_emulated(f"classify in mode {mode!r} with {key}={value!r}")
    variants = classifier(ins, extra_params or {})
    state.axis_maps = {key: axis_map for key, (axis_map, _) in enumerate(variants)}
    return [
        [item | {variant_key(mode): key} if isinstance(item, dict) else item for item in items]
        for key, (_, items) in enumerate(variants)
    ]
