"""What the operators' derivatives are written in: `Arrays` of operators/differentiation.py, in TensorFlow.

A graph may know neither sizes nor ranks, so shapes are computed in it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from tbe_ops.tensorflow import nodes

maximum, minimum, shape, reshape, sum = tf.maximum, tf.minimum, tf.shape, tf.reshape, tf.reduce_sum
rsqrt, sigmoid, exp, erfc, take_rows = tf.math.rsqrt, tf.sigmoid, tf.exp, tf.math.erfc, tf.gather


def operator(name: str, /, **attributes: Any) -> Callable[..., Any]:
    return lambda *inputs: nodes.make(name, inputs, attributes)


def wide(tensor: Tensor) -> Tensor:
    return tf.cast(tensor, tf.float32)


def cast(tensor: Tensor, like: Tensor) -> Tensor:
    return tf.cast(tensor, like.dtype)


def ones(shape: Sequence[Any], like: Tensor) -> Tensor:
    return tf.ones(shape, like.dtype)


def arange(count: Any, like: Tensor) -> Tensor:
    return tf.range(count)


def rows(tensor: Tensor) -> Tensor:
    sizes = tf.shape(tensor)
    return tf.reshape(tensor, [tf.reduce_prod(sizes[:-1]), sizes[-1]])  # -1 would not suit an empty tensor


def _order(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The other axes, and then these."""
    rank = tf.rank(tensor)
    is_moved = tf.reduce_any(tf.range(rank)[:, None] == tf.constant(axes) % rank, axis=1)
    return tf.concat(tf.dynamic_partition(tf.range(rank), tf.cast(is_moved, tf.int32), 2), 0)


def merge(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    if axes == (-1,):
        return tensor
    moved = tf.transpose(tensor, _order(tensor, axes))
    sizes = tf.shape(moved)
    return tf.reshape(moved, tf.concat([sizes[: -len(axes)], [tf.reduce_prod(sizes[-len(axes) :])]], 0))


def unmerge(merged: Tensor, like: Tensor, axes: tuple[int, ...]) -> Tensor:
    if axes == (-1,):
        return merged
    order = _order(like, axes)
    moved = tf.reshape(merged, tf.gather(tf.shape(like), order))
    return tf.transpose(moved, tf.math.invert_permutation(order))


def flip(tensor: Tensor, axis: int) -> Tensor:
    return tf.reverse(tensor, [axis])


def add_rows(values: Tensor, index: Tensor, count: Any) -> Tensor:
    return tf.math.unsorted_segment_sum(values, tf.broadcast_to(index, tf.shape(values)[:2]), count)


def mean(tensor: Tensor) -> Tensor:
    return tf.reduce_mean(tensor, -1, keepdims=True)


def matmul(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
    """TensorFlow's 16-bit products on a CPU are slower than its float32 one, and some sum in 16 bits."""
    return cast(tf.matmul(wide(a), wide(b), transpose_a, transpose_b), a)
