"""Each norm as Keras computes it, for the benchmark."""

from typing import Any

import keras
import tensorflow as tf


def layer_norm(x: tf.Tensor, gamma: Any = None, beta: Any = None, axis: Any = -1, epsilon: float = 1e-5) -> Any:
    layer = keras.layers.LayerNormalization(axis, epsilon, beta is not None, gamma is not None, dtype=x.dtype.name)
    return _holding(layer, x, gamma, beta)


def rms_norm(x: tf.Tensor, gamma: Any = None, axis: Any = -1, epsilon: float = 1e-6) -> Any:
    return _holding(keras.layers.RMSNormalization(axis, epsilon, dtype=x.dtype.name), x, gamma)


def _holding(layer: keras.layers.Layer, x: tf.Tensor, *weights: tf.Tensor | None) -> keras.layers.Layer:
    layer.build(x.shape)
    for variable, value in zip(layer.weights, (each for each in weights if each is not None), strict=False):
        variable.assign(tf.cast(value, variable.dtype))
    return layer
