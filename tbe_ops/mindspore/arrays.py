"""What the operators' derivatives are written in: `Arrays` of operators/differentiation.py, in MindSpore.

MindSpore compiles this source in GRAPH_MODE, where a size may be unknown.
"""

from collections.abc import Callable, Sequence
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from tbe_ops.core.declarations import default_option, framework_declarations

# By operator: call(name, options, inputs). nodes.py fills it, and takes its nodes' gradients from here.
CALLS: dict[str, Callable[..., Any]] = {}

rsqrt, sigmoid, exp, erfc = ops.rsqrt, ops.sigmoid, ops.exp, ops.erfc


def operator(name: str, /, **attributes: Any) -> Callable[..., Any]:
    node = CALLS[name]
    options = tuple(
        default_option(each) if attributes[each.name] == each.default else attributes[each.name]
        for each in framework_declarations()[name].attributes
    )

    def call(*inputs: Tensor | None) -> Any:
        return node(name, options, inputs)

    return call


def wide(tensor: Tensor) -> Tensor:
    return ops.cast(tensor, ms.float32)


def cast(tensor: Tensor, like: Tensor) -> Tensor:
    return ops.cast(tensor, like.dtype)


def ones(shape: Sequence[Any], like: Tensor) -> Tensor:
    return cast(ops.ones(shape, ms.float32), like)  # the CPU fills no bfloat16


def arange(count: Any, like: Tensor) -> Tensor:
    return ops.range(0, count, 1)


def shape(tensor: Tensor) -> Sequence[Any]:
    return tensor.shape


def reshape(tensor: Tensor, shape: Sequence[Any]) -> Tensor:
    return _no_view(ops.reshape(tensor, shape))


def _no_view(gradient: Tensor) -> Tensor:
    """PyNative mode adds to a gradient in place, and then loses a view's own derivative. A graph drops the copy."""
    return gradient * 1 if gradient.dtype == ms.float32 else cast(wide(gradient), gradient)


def rows(tensor: Tensor) -> Tensor:
    return ops.reshape(tensor, (-1, tensor.shape[-1]))


@ops.constexpr
def _orders(axes: tuple[int, ...], rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The permutation that moves these axes to the end, and its inverse."""
    order = sorted(range(rank), key=lambda axis: axis in axes or axis - rank in axes)
    return tuple(order), tuple(map(order.index, range(rank)))


def merge(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    if axes == (-1,):
        return tensor
    moved, width = ops.transpose(tensor, _orders(axes, tensor.ndim)[0]), 1
    for axis in axes:
        width *= tensor.shape[axis]
    return ops.reshape(moved, moved.shape[: -len(axes)] + (width,))  # noqa: RUF005


def unmerge(merged: Tensor, like: Tensor, axes: tuple[int, ...]) -> Tensor:
    if axes == (-1,):
        return merged
    order, inverse = _orders(axes, like.ndim)
    return _no_view(ops.transpose(ops.reshape(merged, tuple([like.shape[axis] for axis in order])), inverse))


def flip(tensor: Tensor, axis: int) -> Tensor:
    return cast(ops.flip(wide(tensor), (axis,)), tensor)


def take_rows(table: Tensor, index: Tensor) -> Tensor:
    return cast(ops.gather(wide(table), index, 0), table)


def add_rows(values: Tensor, index: Tensor, count: Any) -> Tensor:
    return ops.unsorted_segment_sum(values, ops.broadcast_to(index, values.shape[:2]), count)


def sum(tensor: Tensor, axis: int) -> Tensor:
    return ops.ReduceSum()(tensor, axis)


def mean(tensor: Tensor) -> Tensor:
    return ops.ReduceMean(keep_dims=True)(tensor, -1)


def matmul(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
    return cast(ops.MatMul(transpose_a, transpose_b)(wide(a), wide(b)), a)


def maximum(tensor: Tensor, bound: float) -> Tensor:
    return ops.maximum(tensor, bound)


def minimum(tensor: Tensor, bound: float) -> Tensor:
    return ops.minimum(tensor, bound)
