"""Our nodes and Keras's own layers, each inside a tf.function."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

import tbe_ops.tensorflow
from tbe_ops.bench.frameworks import chain
from tbe_ops.operators.registry import operators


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
        "stock": getattr(operators()[operator].required_part("tensorflow_peers"), operator)(x, **others),
    }
    return {name: _traced(chain(function, nodes), x) for name, function in functions.items()}


def _traced(function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> Callable[[], object]:
    """x is an argument, or TensorFlow would fold the whole graph into a constant."""
    return functools.partial(tf.function(lambda x: function(x), autograph=False).get_concrete_function(x), x)
