"""The nodes' gradients, from `gradients` in an operator's tensorflow_rules.py. Without one, it serves for inference.

A rule takes the operator's name, the attributes, the given inputs by name and the gradients of the outputs. It returns
gradients by name. All floating tensors are in float32.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tbe_ops.core.declarations import Declaration
from tbe_ops.operators.registry import operators


def register() -> None:
    for operator in operators().values():
        if rules := operator.part("tensorflow_rules"):
            declaration = operator.declaration
            tf.RegisterGradient(declaration.op_type)(functools.partial(_in_float32, rules.gradients, declaration))


def _in_float32(
    rule: Callable[..., Mapping[str, tf.Tensor]], declaration: Declaration, node: Any, *upstream: tf.Tensor
) -> list[tf.Tensor | None]:
    def widened(tensor: tf.Tensor) -> tf.Tensor:
        tensor = tf.convert_to_tensor(tensor)  # the gradient of a gather is sparse
        return tf.cast(tensor, tf.float32) if tensor.dtype.is_floating else tensor

    attributes = {each.name: node.get_attr(each.name) for each in declaration.attributes}
    # A graph gives bytes, and eager execution a string.
    attributes |= {
        each.name: tf.compat.as_str(attributes[each.name]) for each in declaration.attributes if each.choices
    }
    absent = node.get_attr("absent") if declaration.may_have_gaps else ()
    names = (each.name for place, each in enumerate(declaration.inputs) if place not in absent)
    inputs = dict(zip(names, node.inputs, strict=False))
    found = rule(
        declaration.name, attributes, {name: widened(each) for name, each in inputs.items()}, *map(widened, upstream)
    )
    return [
        tf.cast(tf.reshape(found[name], tf.shape(tensor)), tensor.dtype) if tensor.dtype.is_floating else None
        for name, tensor in inputs.items()
    ]
