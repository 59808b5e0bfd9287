"""Running the original graph and the fused one on the same random inputs."""

from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tbe_ops.core.errors import ArgumentError
from tbe_ops.fusion.tensorflow.graph_def import GraphDef, import_graph, read, read_inputs, sinks
from tbe_ops.fusion.verification import Verification, check_sample_size, compare

_UNKNOWN_BATCH, _UNKNOWN_LENGTH = 2, 7
_PREFIX = "model"
_NESTING = {"Enter": 1, "Switch": 1, "Merge": -1, "Exit": -2}


def compare_graphs(model: Path, fused: GraphDef, tolerance: float) -> Verification:
    original = read(model)
    graph = import_graph(original, model)
    generator = np.random.default_rng(0)
    feeds = {tensor.op.name: _sample(tensor, generator, model) for tensor in read_inputs(graph)}
    unread = sinks(original)
    outputs = [tensor.name for op in _always_run(graph) if op.name in unread for tensor in op.outputs]
    try:
        expected = _run(original, feeds, outputs)
    except tf.errors.OpError as error:
        shapes = ", ".join(f"{name} {value.shape}" for name, value in feeds.items())
        cause = error.message.partition("\n\t [[")[0].strip().rpartition("\n")[2]  # between two stack traces
        raise ArgumentError(
            f"{model} does not run on random inputs ({shapes}): {cause}; "
            "freeze it with known sizes, or fuse it without verifying"
        ) from error
    import_module("tbe_ops.tensorflow")  # registers our nodes, which takes a C++ compiler that fusing alone does not
    return compare(expected, _run(fused, feeds, outputs), tolerance)


def _always_run(graph: tf.Graph) -> list[tf.Operation]:
    """Not the placeholders, nor the nodes in a branch or a loop, whose values cannot be fetched."""
    depths: dict[str, int] = {}
    for op in graph.get_operations():
        sources = (*(tensor.op for tensor in op.inputs), *op.control_inputs)
        depth = max((depths.get(source.name, 0) for source in sources), default=0)
        is_loop_head = op.type == "Merge" and any(source.type == "Enter" for source in sources)
        depths[op.name] = depth + (0 if is_loop_head else _NESTING.get(op.type, 0))
    return [op for op in graph.get_operations() if depths[op.name] <= 0 and op.type != "Placeholder"]


def _run(graph_def: GraphDef, feeds: dict[str, np.ndarray], outputs: list[str]) -> dict[str, np.ndarray]:
    """The values of the named tensors, given those of the named placeholders."""
    runnable = GraphDef()
    runnable.CopyFrom(graph_def)
    for node in runnable.node:
        if "seed" in node.attr:  # both graphs must draw the same numbers
            node.attr["seed"].i = 1
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(runnable, name=_PREFIX)
    config = tf.compat.v1.ConfigProto(allow_soft_placement=True, device_count={"GPU": 0})
    config.graph_options.rewrite_options.disable_meta_optimizer = True  # the nodes as written, not Grappler's fusions
    with tf.compat.v1.Session(graph=graph, config=config) as session:
        values = session.run(
            {name: f"{_PREFIX}/{name}" for name in outputs},
            {f"{_PREFIX}/{name}:0": value for name, value in feeds.items()},
        )
    return {name.removesuffix(":0"): np.asarray(value) for name, value in values.items()}


def _sample(tensor: tf.Tensor, generator: np.random.Generator, model: Path) -> Any:
    dtype = tensor.dtype
    if tensor.shape.rank is None or not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
        raise ArgumentError(
            f"{model}: cannot make up a value for {tensor.op.name}, a {dtype.name} of shape {tensor.shape}; "
            "fuse it without verifying"
        )
    shape = [
        size if size is not None else _UNKNOWN_LENGTH if axis else _UNKNOWN_BATCH
        for axis, size in enumerate(tensor.shape)
    ]
    check_sample_size(model, tensor.op.name, shape)
    # 0 and 1 are valid as token ids, as segment ids and in a mask.
    values = generator.standard_normal(shape) if dtype.is_floating else generator.random(shape) < 0.75
    return np.asarray(values).astype(dtype.as_numpy_dtype)
