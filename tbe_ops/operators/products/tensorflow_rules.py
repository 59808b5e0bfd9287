"""The gradients of the activations and their products, from TensorFlow's own operators."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tbe_ops.operators.products.slopes import left_factor

Tensors = Mapping[str, tf.Tensor]


def _as_rows(tensor: tf.Tensor) -> tf.Tensor:
    shape = tf.shape(tensor)
    return tf.reshape(tensor, [tf.reduce_prod(shape[:-1]), shape[-1]])  # -1 would not suit an empty tensor


def gradients(name: str, attributes: Mapping[str, Any], inputs: Tensors, dy: tf.Tensor) -> Tensors:
    names = [each for each in ("x", "gate", "up") if each in inputs]
    form = attributes["approximate" if "x" in inputs else "activation"]
    left, slopes = left_factor(tf.math, form)([inputs[each] for each in names])
    found, d_left = {}, dy
    if "w" in inputs:
        rows, dy, is_transposed = _as_rows(left), _as_rows(dy), attributes["transpose_w"]
        d_left = tf.reshape(tf.matmul(dy, inputs["w"], transpose_b=not is_transposed), tf.shape(left))
        factors = (dy, rows) if is_transposed else (rows, dy)
        found = {"w": tf.matmul(*factors, transpose_a=True), "bias": tf.reduce_sum(dy, 0)}
    return found | {each: d_left * slope for each, slope in zip(names, slopes, strict=True)}
