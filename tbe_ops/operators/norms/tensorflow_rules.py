"""The norms' gradients, from TensorFlow's own operators."""

import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

Tensors = Mapping[str, tf.Tensor]


def gradients(
    name: str, attributes: Mapping[str, Any], inputs: Tensors, dy: tf.Tensor, dsum: tf.Tensor | None = None
) -> Tensors:
    centre = name.endswith("layer_norm")
    x = inputs["x"] + inputs["residual"] if "residual" in inputs else inputs["x"]
    axes = list(attributes["axes"])
    mean = functools.partial(tf.reduce_mean, axis=axes, keepdims=True)
    if centre:
        x -= mean(x)
    scale = tf.math.rsqrt(mean(tf.square(x)) + attributes["epsilon"])
    normalised = x * scale

    found = {}
    if "gamma" in inputs:
        rank = tf.rank(x)
        is_normalised = tf.reduce_any(tf.range(rank)[:, None] == tf.constant(axes) % rank, axis=1)
        other_axes = tf.where(~is_normalised)[:, 0]
        found["gamma"] = tf.reduce_sum(dy * normalised, other_axes)
        if "beta" in inputs:
            found["beta"] = tf.reduce_sum(dy, other_axes)
        dy *= tf.reshape(inputs["gamma"], tf.where(is_normalised, tf.shape(x), 1))

    dx = dy - normalised * mean(dy * normalised)
    dx = (dx - mean(dy) if centre else dx) * scale
    if dsum is not None:
        dx += dsum
    return {**found, "x": dx, "residual": dx}
