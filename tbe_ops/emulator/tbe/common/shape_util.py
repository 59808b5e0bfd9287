"""`tbe.common.utils.shape_util`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tbe_ops.emulator.tbe.common.op_context import compute_scope, operator_state
from tbe_ops.emulator.tbe.kernel import dim_variable
from tbe_ops.emulator.tbe.refusal import not_emulated, refusal

__all__ = ["axis_check", "shape_to_list", "variable_shape"]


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


def variable_shape(inputs: Sequence[Mapping[str, Any]], op_mode: str = "elewise") -> list[list[Any]]:
    """The shapes of one case of `classify`, with a variable for each unknown dimension."""
    from tbe_ops.emulator.tbe.tvm_api import var

    if op_mode != "norm":
        raise not_emulated(f"variable_shape in mode {op_mode!r}, only in 'norm'")
    scope = compute_scope("variable_shape")
    patterns = {item.get("norm_pattern") if isinstance(item, Mapping) else None for item in inputs}
    layouts = operator_state("variable_shape").layouts
    if len(patterns) != 1 or not patterns <= layouts.keys():
        raise refusal("variable_shape takes the tensors of one case of classify, without its reduce axes")
    scope.layout = layouts[inputs[0]["norm_pattern"]]
    variables = [var(dim_variable(axis), "int64") for axis in range(len(scope.layout.axis_groups))]
    return [[variables[axis] if dim == -1 else dim for axis, dim in enumerate(item["shape"])] for item in inputs]
