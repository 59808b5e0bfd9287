"""RoPE's gradients, from TensorFlow's own operators."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

Tensors = Mapping[str, tf.Tensor]


def gradients(name: str, attributes: Mapping[str, Any], inputs: Tensors, dy: tf.Tensor) -> Tensors:
    """Each pair gets an axis, on which a table with one value a pair broadcasts."""
    layout, pair_axis = attributes["layout"], -2 if attributes["mode"] == "half" else -1
    shape = tf.shape(inputs["x"])
    rotated = attributes["rotary_dim"] or shape[3]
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
    found = tape.gradient(y, sources, paired(dy[..., :rotated]))
    return {**found, "x": tf.concat([found["x"], dy[..., rotated:]], -1)}
