"""Our nodes and Keras's own layers, each inside a tf.function."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tbe_ops.tensorflow
from tbe_ops.bench.frameworks import chain
from tbe_ops.core.errors import ArgumentError


def contenders(operator: str, arguments: dict[str, Any], nodes: int = 1) -> dict[str, Callable[[], object]]:
    """Ready-to-time calls, from the public function's name and arguments."""
    x = tf.constant(arguments["x"])
    others = {
        name: tf.constant(value) if isinstance(value, np.ndarray) else value
        for name, value in arguments.items()
        if name != "x"
    }
    functions = {
        "in graph": functools.partial(getattr(tbe_ops.tensorflow, operator), **others),
        "stock": _STOCK[operator](x, **others),
    }
    return {name: _traced(chain(function, nodes), x) for name, function in functions.items()}


def _traced(function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> Callable[[], object]:
    """x is an argument, or TensorFlow would fold the whole graph into a constant."""
    return functools.partial(tf.function(lambda x: function(x), autograph=False).get_concrete_function(x), x)


def _holding(layer: keras.layers.Layer, x: tf.Tensor, *weights: tf.Tensor | None) -> keras.layers.Layer:
    layer.build(x.shape)
    for variable, value in zip(layer.weights, (each for each in weights if each is not None), strict=False):
        variable.assign(tf.cast(value, variable.dtype))
    return layer


def _layer_norm(x: tf.Tensor, gamma: Any = None, beta: Any = None, axis: Any = -1, epsilon: float = 1e-5) -> Any:
    layer = keras.layers.LayerNormalization(axis, epsilon, beta is not None, gamma is not None, dtype=x.dtype.name)
    return _holding(layer, x, gamma, beta)


def _rms_norm(x: tf.Tensor, gamma: Any = None, axis: Any = -1, epsilon: float = 1e-6) -> Any:
    return _holding(keras.layers.RMSNormalization(axis, epsilon, dtype=x.dtype.name), x, gamma)


def _gelu_matmul(x: tf.Tensor, w: Any, bias: Any = None, approximate: str = "tanh", transpose_w: bool = False) -> Any:
    kernel = tf.transpose(w) if transpose_w else w
    dense = keras.layers.Dense(kernel.shape[1], use_bias=bias is not None, dtype=x.dtype.name)
    _holding(dense, x, kernel, bias)
    return lambda x: dense(keras.activations.gelu(x, approximate == "tanh"))


def _rope(x: tf.Tensor, cos: Any, sin: Any, mode: str = "half", layout: str = "BSND") -> Any:
    """Keras has no such layer. This is the usual rotation of halves, with one table value a pair."""
    if (mode, layout) != ("half", "BSND"):
        raise ArgumentError(f"the stock rotation is for mode half and layout BSND, not {mode} and {layout}")
    cos, sin = (tf.cast(table[: x.shape[1], None], x.dtype) for table in (cos, sin))

    def rotate(x: tf.Tensor) -> tf.Tensor:
        first, second = tf.split(x, 2, -1)
        return tf.concat([first * cos - second * sin, second * cos + first * sin], -1)

    return rotate


_STOCK: dict[str, Callable[..., Any]] = {
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "gelu_matmul": _gelu_matmul,
    "rope": _rope,
}
