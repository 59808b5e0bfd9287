"""`tbe.common.utils.shape_util`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from tbe_ops.emulator.tbe.common.op_context import compute_scope, operator_state, variant_key
from tbe_ops.emulator.tbe.kernel import dim_variable
from tbe_ops.emulator.tbe.refusal import not_emulated, refusal

__all__ = [
    "axis_check",
    "broadcast_shapes",
    "compare_tensor_dict_key",
    "produce_shapes",
    "refine_axis",
    "refine_shape_axes",
    "refine_shapes_for_broadcast",
    "scalar2tensor_one",
    "shape_refine",
    "shape_to_list",
    "unify_broadcast_shapes",
    "variable_shape",
    "wrap_axes_to_positive",
]


def shape_to_list(shape: Iterable[Any]) -> list[Any]:
    """Known dimensions become ints; the others stay expressions."""
    return [getattr(dim, "value", dim) for dim in shape]


def axis_check(shape_len: int, axis: int | Sequence[int]) -> Any:
    """Make an axis non-negative. A list of axes comes back sorted and without repeats."""
    if isinstance(axis, list):
        axis[:] = [axis_check(shape_len, item) for item in axis]  # CANN writes to the caller's list too
        return sorted(set(axis))
    if not isinstance(axis, int) or not -shape_len <= axis < shape_len:
        raise refusal(f"an axis must be an int from {-shape_len} to {shape_len - 1}, or a list of them; got {axis!r}")
    return axis % shape_len


def scalar2tensor_one(shape: Sequence[int]) -> Sequence[int]:
    return [1] if isinstance(shape, list | tuple) and not shape else shape


def wrap_axes_to_positive(axes: int | Sequence[int], rank: int) -> list[int]:
    return [axis_check(rank, axis) for axis in (axes if isinstance(axes, Sequence) else [axes])]


def refine_axis(axis: int | Sequence[int], shape: Sequence[int]) -> list[int]:
    """The axes, made non-negative, without those of length 1."""
    return [index for index in wrap_axes_to_positive(axis, len(shape)) if shape[index] > 1]


def refine_shape_axes(shape: Sequence[int], axes: int | Sequence[int]) -> tuple[Sequence[int], Any]:
    """Drop 1s, and merge neighbours that are both reduced or both kept. As in CANN, the axes keep their old numbers."""
    if len(shape) == 1:
        return shape, axes
    reduced = wrap_axes_to_positive(axes, len(shape))
    runs = [list(run) for _, run in groupby((i for i, dim in enumerate(shape) if dim != 1), reduced.__contains__)]
    return [math.prod(shape[i] for i in run) for run in runs] or [1], [run[0] for run in runs if run[0] in reduced]


def shape_refine(shape: Sequence[int], reduce_axis: Any = None, keep_dims: bool = True) -> list[int]:
    """The shape without its 1s."""
    if reduce_axis is not None:
        raise not_emulated("shape_refine with reduce_axis")
    return [dim for dim in shape if dim > 1] or [1]


def compare_tensor_dict_key(dict1: Mapping[str, Any], dict2: Mapping[str, Any], dict_key: str) -> None:
    if not all(isinstance(item, dict) and dict_key in item for item in (dict1, dict2)):
        raise refusal(f"compare_tensor_dict_key takes two dicts that have {dict_key!r}")
    values = dict1[dict_key], dict2[dict_key]
    a, b = (x.lower() if isinstance(x, str) else list(x) if isinstance(x, tuple) else x for x in values)
    if a != b:
        raise refusal(f"two tensors must have the same {dict_key}, got {values[0]!r} and {values[1]!r}")


def unify_broadcast_shapes(shapes: Sequence[Iterable[Any]], op_name: str = "") -> tuple[list[Any], ...]:
    """Each shape with leading 1s up to the greatest rank, then the shape that all broadcast to."""
    lists = [shape_to_list(shape) for shape in shapes]
    rank = max(map(len, lists))
    lists = [[1] * (rank - len(shape)) + shape for shape in lists]
    full = []
    for column in zip(*lists, strict=True):
        first, *others = [dim for dim in column if dim != 1] or [1]
        if any(dim != first for dim in others):
            raise refusal(f"cannot broadcast the shapes {lists} to one", "E80013")
        full.append(first)
    return (*lists, full)


def broadcast_shapes(
    shape1: Iterable[Any],
    shape2: Iterable[Any],
    op_name: str = "",
    param_name_input1: str = "",
    param_name_input2: str = "",
) -> tuple[list[Any], ...]:
    return unify_broadcast_shapes([shape1, shape2])


def produce_shapes(shape1: Iterable[Any], shape2: Iterable[Any]) -> tuple[list[Any], ...]:
    return unify_broadcast_shapes([shape1, shape2])


def refine_shapes_for_broadcast(shape1: Iterable[int], shape2: Iterable[int]) -> tuple[list[int], list[int]]:
    """Both shapes without the axes where both are 1, and with neighbours merged that broadcast alike."""
    a, b, _ = unify_broadcast_shapes([shape1, shape2])
    pairs = [pair for pair in zip(a, b, strict=True) if pair != (1, 1)] or [(1, 1)]
    runs = [list(run) for _, run in groupby(pairs, lambda pair: (pair[0] == 1, pair[1] == 1))]
    return [math.prod(x for x, _ in run) for run in runs], [math.prod(y for _, y in run) for run in runs]


def variable_shape(inputs: Sequence[Mapping[str, Any]], op_mode: str = "elewise") -> list[list[Any]]:
    """The shapes of one variant from `classify`, with a variable for each unknown dimension."""
    from tbe_ops.emulator.apache_tvm import te  # slow to import
    from tbe_ops.emulator.tbe.expr import wrap

    state, scope = operator_state("variable_shape"), compute_scope("variable_shape")
    keys = {item.get(variant_key(state.classify_mode)) if isinstance(item, Mapping) else None for item in inputs}
    if len(keys) != 1 or not keys <= state.axis_maps.keys():
        raise refusal("variable_shape takes the dicts of one variant from classify, without a list of reduce axes")
    needed = "elewise" if state.classify_mode == "broadcast" else state.classify_mode
    if op_mode != needed:
        raise refusal(f"after classify in mode {state.classify_mode!r}, variable_shape needs op_mode={needed!r}")
    scope.axis_map = state.axis_maps[inputs[0][variant_key(state.classify_mode)]]
    variables = [wrap(te.var(dim_variable(axis), "int64")) for axis in range(len(scope.axis_map.axis_groups))]
    return [[variables[axis] if dim == -1 else dim for axis, dim in enumerate(item["shape"])] for item in inputs]
