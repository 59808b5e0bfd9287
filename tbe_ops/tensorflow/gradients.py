"""The nodes' gradients, composed of TensorFlow's own operators in float32."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tbe_ops.core.op_schema import OpSchema
from tbe_ops.operators.registry import operators

Tensors = Mapping[str, tf.Tensor]  # by op_info's names
# From the node, its inputs and its outputs' gradients to its inputs' gradients. Those of absent inputs are dropped.
Rule = Callable[..., Tensors]


def register() -> None:
    rules: dict[str, Rule] = {
        "gelu_matmul": _gelu_matmul,
        "layer_norm": functools.partial(_norm, centre=True),
        "rms_norm": functools.partial(_norm, centre=False),
        "add_layer_norm": functools.partial(_norm, centre=True),
        "add_rms_norm": functools.partial(_norm, centre=False),
        "rope": _rope,
    }
    for name, rule in rules.items():
        schema = operators()[name].schema
        tf.RegisterGradient(schema.op_type)(functools.partial(_in_float32, rule, schema))


def _in_float32(rule: Rule, schema: OpSchema, node: Any, *upstream: tf.Tensor) -> list[tf.Tensor | None]:
    def widened(tensor: tf.Tensor) -> tf.Tensor:
        tensor = tf.convert_to_tensor(tensor)  # the gradient of a gather is sparse
        return tf.cast(tensor, tf.float32) if tensor.dtype.is_floating else tensor

    inputs = dict(zip((tensor.name for tensor in schema.inputs), node.inputs, strict=False))
    gradients = rule(node, {name: widened(tensor) for name, tensor in inputs.items()}, *map(widened, upstream))
    return [
        tf.cast(tf.reshape(gradients[name], tf.shape(tensor)), tensor.dtype) if tensor.dtype.is_floating else None
        for name, tensor in inputs.items()
    ]


def _norm(node: Any, inputs: Tensors, dy: tf.Tensor, dsum: tf.Tensor | None = None, *, centre: bool) -> Tensors:
    x = inputs["x"] + inputs["residual"] if "residual" in inputs else inputs["x"]
    axes = list(node.get_attr("axes"))
    mean = functools.partial(tf.reduce_mean, axis=axes, keepdims=True)
    if centre:
        x -= mean(x)
    scale = tf.math.rsqrt(mean(tf.square(x)) + node.get_attr("epsilon"))
    normalised = x * scale

    gradients = {}
    if "gamma" in inputs:
        rank = tf.rank(x)
        is_normalised = tf.reduce_any(tf.range(rank)[:, None] == tf.constant(axes) % rank, axis=1)
        other_axes = tf.where(~is_normalised)[:, 0]
        gradients["gamma"] = tf.reduce_sum(dy * normalised, other_axes)
        if "beta" in inputs:
            gradients["beta"] = tf.reduce_sum(dy, other_axes)
        dy *= tf.reshape(inputs["gamma"], tf.where(is_normalised, tf.shape(x), 1))

    dx = dy - normalised * mean(dy * normalised)
    dx = (dx - mean(dy) if centre else dx) * scale
    if dsum is not None:
        dx += dsum
    return {**gradients, "x": dx, "residual": dx}


def _gelu_matmul(node: Any, inputs: Tensors, dy: tf.Tensor) -> Tensors:
    def as_rows(tensor: tf.Tensor) -> tf.Tensor:
        shape = tf.shape(tensor)
        return tf.reshape(tensor, [tf.reduce_prod(shape[:-1]), shape[-1]])  # -1 would not suit an empty tensor

    x, dy, is_transposed = as_rows(inputs["x"]), as_rows(dy), node.get_attr("transpose_w")
    with tf.GradientTape() as tape:
        tape.watch(x)
        activation = tf.nn.gelu(x, approximate=_text(node, "approximate") == "tanh")
    dx = tape.gradient(activation, x, tf.matmul(dy, inputs["w"], transpose_b=not is_transposed))
    left, right = (dy, activation) if is_transposed else (activation, dy)
    return {"x": dx, "w": tf.matmul(left, right, transpose_a=True), "bias": tf.reduce_sum(dy, 0)}


def _rope(node: Any, inputs: Tensors, dy: tf.Tensor) -> Tensors:
    """Each pair gets an axis, on which a table with one value a pair broadcasts."""
    layout, pair_axis = _text(node, "layout"), -2 if _text(node, "mode") == "half" else -1
    shape = tf.shape(inputs["x"])
    rotated = node.get_attr("rotary_dim") or shape[3]
    pairs = rotated // 2

    def paired(tensor: tf.Tensor) -> tf.Tensor:
        sizes = tf.shape(tensor)
        members = sizes[-1] // pairs
        return tf.reshape(tensor, tf.concat([sizes[:-1], [members, pairs] if pair_axis == -2 else [pairs, members]], 0))

    def factors(table: tf.Tensor) -> tf.Tensor:
        if "positions" in inputs:
            rows = tf.gather(table, inputs["positions"])
        else:
            rows = table[..., : shape[layout.index("S")], :]
        return paired(tf.expand_dims(rows, layout.index("N") - 4))

    sources = {"x": inputs["x"][..., :rotated], "cos": inputs["cos"], "sin": inputs["sin"]}
    signs = [[-1.0], [1.0]] if pair_axis == -2 else [-1.0, 1.0]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        x = paired(sources["x"])
        y = x * factors(sources["cos"]) + tf.reverse(x, [pair_axis]) * (factors(sources["sin"]) * signs)
    gradients = tape.gradient(y, sources, paired(dy[..., :rotated]))
    return {**gradients, "x": tf.concat([gradients["x"], dy[..., rotated:]], -1)}


def _text(node: Any, attribute: str) -> str:
    """A graph gives bytes, and eager execution a string."""
    return tf.compat.as_str(node.get_attr(attribute))
