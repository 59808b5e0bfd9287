"""GELU+MatMul as Keras computes it, for the benchmark."""

from typing import Any

import keras
import tensorflow as tf


def gelu_matmul(x: tf.Tensor, w: Any, bias: Any = None, approximate: str = "tanh", transpose_w: bool = False) -> Any:
    kernel = tf.transpose(w) if transpose_w else w
    dense = keras.layers.Dense(kernel.shape[1], use_bias=bias is not None, dtype=x.dtype.name)
    dense.build(x.shape)
    dense.set_weights([tf.cast(each, x.dtype) for each in (kernel, bias) if each is not None])
    if approximate == "sigmoid":
        return lambda x: dense(x * tf.sigmoid(1.702 * x))
    return lambda x: dense(keras.activations.gelu(x, approximate == "tanh"))
