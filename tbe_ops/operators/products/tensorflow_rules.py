"""GELU+MatMul's gradients, from TensorFlow's own operators."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

Tensors = Mapping[str, tf.Tensor]


def gradients(name: str, attributes: Mapping[str, Any], inputs: Tensors, dy: tf.Tensor) -> Tensors:
    def as_rows(tensor: tf.Tensor) -> tf.Tensor:
        shape = tf.shape(tensor)
        return tf.reshape(tensor, [tf.reduce_prod(shape[:-1]), shape[-1]])  # -1 would not suit an empty tensor

    x, dy, is_transposed = as_rows(inputs["x"]), as_rows(dy), attributes["transpose_w"]
    with tf.GradientTape() as tape:
        tape.watch(x)
        activation = tf.nn.gelu(x, approximate=attributes["approximate"] == "tanh")
    dx = tape.gradient(activation, x, tf.matmul(dy, inputs["w"], transpose_b=not is_transposed))
    left, right = (dy, activation) if is_transposed else (activation, dy)
    return {"x": dx, "w": tf.matmul(left, right, transpose_a=True), "bias": tf.reduce_sum(dy, 0)}
