"""RoPE as Keras computes it, for the benchmark."""

from typing import Any

import tensorflow as tf

from tbe_ops.core.errors import ArgumentError


def rope(x: tf.Tensor, cos: Any, sin: Any, mode: str = "half", layout: str = "BSND") -> Any:
    """Keras has no such layer. This is the usual rotation of halves, with one table value a pair."""
    if (mode, layout) != ("half", "BSND"):
        raise ArgumentError(f"the stock rotation is for mode half and layout BSND, not {mode} and {layout}")
    cos, sin = (tf.cast(table[: x.shape[1], None], x.dtype) for table in (cos, sin))

    def rotate(x: tf.Tensor) -> tf.Tensor:
        first, second = tf.split(x, 2, -1)
        return tf.concat([first * cos - second * sin, second * cos + first * sin], -1)

    return rotate
