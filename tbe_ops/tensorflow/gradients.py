"""The nodes' gradients, from an operator's derivatives.py. Without one, it serves for inference.

TensorFlow derives forward mode from these, by differentiating a gradient with respect to what came from upstream.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tbe_ops.core.declarations import Declaration, attributes_from_node
from tbe_ops.operators.differentiation import Call, Rule, Tensors
from tbe_ops.operators.registry import framework_operators
from tbe_ops.patterns.tensorflow.constants import attribute
from tbe_ops.tensorflow import arrays


def register() -> None:
    for operator in framework_operators().values():
        if derivatives := operator.part("derivatives"):
            declaration = operator.declaration
            make_rule = functools.partial(derivatives.backward, arrays)
            if declaration.is_backward:
                make_rule = functools.partial(_through, functools.partial(derivatives.composed, arrays), declaration)
            tf.RegisterGradient(declaration.op_type)(functools.partial(_gradients, make_rule, declaration))


def _gradients(
    make_rule: Callable[[Call], Rule], declaration: Declaration, node: Any, *upstream: tf.Tensor | None
) -> list[tf.Tensor | None]:
    absent = node.get_attr("absent") if declaration.may_have_gaps else ()
    places = [place for place in range(len(declaration.inputs)) if place not in absent][: len(node.inputs)]
    given = dict(zip(places, node.inputs, strict=True))
    unwatched = getattr(node, "skip_input_indices", None) or ()  # only a tape tells
    wanted = [
        declaration.inputs[place].name
        for index, place in enumerate(places)
        if given[place].dtype.is_floating and index not in unwatched
    ]
    if not wanted:
        return [None] * len(places)

    values = {each.name: attribute(node, each.name) for each in declaration.attributes}
    rule = make_rule(Call(declaration.name, attributes_from_node(declaration, values), wanted))
    upstream = tuple(  # the gradient of a gather is sparse
        tf.zeros_like(output) if each is None else tf.convert_to_tensor(each)
        for each, output in zip(upstream, node.outputs, strict=True)
    )
    found = rule((*map(given.get, range(len(declaration.inputs))), *node.outputs), upstream)
    return [None if found[place] is None else _like(found[place], given[place]) for place in places]


def _like(gradient: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    gradient = tf.cast(gradient, tensor.dtype)
    gradient.set_shape(tensor.shape)
    return gradient


def _through(composed: Callable[[Call], Rule], declaration: Declaration, call: Call) -> Rule:
    """A backward operator's rule: TensorFlow's own gradient of the same function in elementary steps."""

    def rule(tensors: Tensors, upstream: Sequence[tf.Tensor]) -> Tensors:
        # A tape sums over every use of a tensor, so one that is given twice must become two.
        inputs = [None if each is None else tf.identity(each) for each in tensors[: len(declaration.inputs)]]
        sources = {
            each.name: tensor
            for each, tensor in zip(declaration.inputs, inputs, strict=True)
            if each.name in call.wanted
        }
        with tf.GradientTape() as tape:
            tape.watch(sources)
            outputs = composed(call)(*inputs)
        found = tape.gradient(list(outputs), sources, list(upstream))
        return tuple(found.get(each.name) for each in declaration.inputs)

    return rule
