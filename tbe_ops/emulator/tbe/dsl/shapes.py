"""DSL calls that change the shape: broadcasts and reductions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tbe_ops.emulator.apache_tvm import te, tirx
from tbe_ops.emulator.tbe.common.shape_util import axis_check
from tbe_ops.emulator.tbe.dsl.elementwise import vmuls
from tbe_ops.emulator.tbe.dsl.operands import first_operand, matching_operand, require_dtype, scalar_operand
from tbe_ops.emulator.tbe.expr import Node, PrimExpr, constant, is_scalar, wrap
from tbe_ops.emulator.tbe.graph import (
    BROADCAST,
    ELEWISE,
    REDUCE,
    Tensor,
    as_index,
    as_shape,
    describe_shape,
    make_node,
    same_dim,
    same_shape,
    to_te,
)
from tbe_ops.emulator.tbe.refusal import BAD_DTYPE, refusal

Axis = int | Sequence[int]


def broadcast(var_: Tensor | PrimExpr | float, shape: Sequence[Any], output_dtype: str | None = None) -> Tensor:
    """Stretch dimensions of 1, aligning on the right, or fill `shape` with a scalar."""
    dims = as_shape(shape)
    if is_scalar(var_):
        return _fill(var_, dims, output_dtype)
    x = first_operand("broadcast", var_)
    added = len(dims) - len(x.shape)
    kept = [same_dim(old, new) for old, new in zip(x.shape, dims[max(added, 0) :], strict=False)]
    if added < 0 or not all(keep or same_dim(old, as_index(1)) for keep, old in zip(kept, x.shape, strict=True)):
        raise refusal(
            f"cannot broadcast {describe_shape(x.shape)} to {describe_shape(dims)}: "
            "shapes align on the right, and only a dimension known to be 1 stretches"
        )
    if isinstance(var_, Tensor) and same_shape([as_index(1)] * added + list(x.shape), dims):
        return var_

    def body(*i: Node) -> Node:
        return x(*(index if keep else as_index(0) for index, keep in zip(i[added:], kept, strict=True)))

    return Tensor(make_node(BROADCAST, "broadcast", dims, body))


def _fill(value: Any, dims: Sequence[Node], output_dtype: str | None) -> Tensor:
    if isinstance(value, float):
        # CANN types a Python float as float16 before it looks at output_dtype.
        checked = constant(value, "float16")
        value = wrap(constant(float(np.float16(checked.value)), "float16"))
    own_dtype = value.dtype if isinstance(value, PrimExpr) else "int32"
    for dtype in (own_dtype, output_dtype or own_dtype):
        require_dtype("broadcast", dtype)
    scalar = scalar_operand("broadcast", value, output_dtype or own_dtype)
    return Tensor(make_node(BROADCAST, "broadcast", dims, lambda *i: scalar))


def _axes(x: te.Tensor, axis: Axis) -> list[int]:
    return axis_check(len(x.shape), list(axis) if isinstance(axis, list | tuple) else [axis])  # type: ignore[list-item]


def _loops(x: te.Tensor, axis: Axis) -> dict[int, Node]:
    return {a: te.reduce_axis((as_index(0).astype(x.shape[a].ty), x.shape[a]), f"k{a}") for a in _axes(x, axis)}


def _reduce(call: str, reducer: Callable[..., Node], operand: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    return _reduce_over(call, reducer, operand, _loops(first_operand(call, operand, BAD_DTYPE), axis), keepdims)


def _reduce_over(
    call: str, reducer: Callable[..., Node], operand: Tensor, loops: dict[int, Node], keepdims: bool
) -> Tensor:
    x = to_te(operand)
    if not loops:
        return vmuls(operand, 1)
    result_axes = [a for a in range(len(x.shape)) if keepdims or a not in loops]
    shape = [as_index(1) if a in loops else x.shape[a] for a in result_axes] or [as_index(1)]

    def body(*i: Node) -> Node:
        indices = dict(zip(result_axes, i, strict=False)) | {a: loop.var for a, loop in loops.items()}
        return reducer(x(*(indices[a] for a in range(len(x.shape)))), axis=list(loops.values()))

    return Tensor(make_node(REDUCE, call, shape, body))


def reduce_sum(raw_tensor: Tensor, axis: Axis, keepdims: bool = False) -> Tensor:
    return _reduce("reduce_sum", te.sum, raw_tensor, axis, keepdims)


def reduce_max(raw_tensor: Tensor, axis: Axis, keepdims: bool = False, impl_mode: str = "high_performance") -> Tensor:
    return _reduce("reduce_max", te.max, raw_tensor, axis, keepdims)


def reduce_min(raw_tensor: Tensor, axis: Axis, keepdims: bool = False, impl_mode: str = "high_performance") -> Tensor:
    return _reduce("reduce_min", te.min, raw_tensor, axis, keepdims)


def reduce_prod(raw_tensor: Tensor, axis: Axis, keepdims: bool = False) -> Tensor:
    product = te.comm_reducer(lambda a, b: a * b, lambda dtype: constant(1, str(dtype)), name="prod")
    return _reduce("reduce_prod", product, raw_tensor, axis, keepdims)


def tuple_sum(input_tensors: Sequence[Tensor], axis: Axis, keepdims: bool = False) -> list[Tensor]:
    """The sums of two tensors of one shape. CANN would drop a third without a word."""
    if not isinstance(input_tensors, list | tuple) or len(input_tensors) != 2:
        raise refusal("tuple_sum takes a list of two tensors")
    first = first_operand("tuple_sum", input_tensors[0])
    matching_operand("tuple_sum", input_tensors[1], first)
    loops = _loops(first, axis)  # shared, which is how `auto_schedule` knows the pair
    return [_reduce_over("tuple_sum", te.sum, tensor, loops, keepdims) for tensor in input_tensors]


def reduce_mean(raw_tensor: Tensor, axis: Axis, keepdims: bool = False) -> Tensor:
    """The sum divided by the product of the storage dimensions, padding included."""
    total = to_te(_reduce("reduce_mean", te.sum, raw_tensor, axis, keepdims))
    count = math.prod(raw_tensor.shape[a] for a in _axes(to_te(raw_tensor), axis))
    divisor = scalar_operand("reduce_mean", count, raw_tensor.dtype)
    return Tensor(make_node(ELEWISE, "reduce_mean", total.shape, lambda *i: tirx.Div(total(*i), divisor)))
