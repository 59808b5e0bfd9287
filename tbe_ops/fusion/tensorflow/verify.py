"""Running the original graph and the fused one on the same inputs."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tbe_ops.core.errors import ArgumentError
from tbe_ops.fusion.options import Options
from tbe_ops.fusion.samples import Feeds, Input, described, samples
from tbe_ops.fusion.tensorflow.graph_def import GraphDef, import_graph, node_name, read_inputs, sinks
from tbe_ops.fusion.tensorflow.sessions import first_cause, plain_session
from tbe_ops.fusion.tensorflow.side_effects import all_nodes, never_run
from tbe_ops.fusion.verification import CannotVerifyError, Outputs, Verification, compare, if_large, nudge_factor
from tbe_ops.patterns.graph import OUR_TYPES

_NESTING = {"Enter": 1, "Switch": 1, "Merge": -1, "Exit": -2}


def compare_graphs(
    model: Path, original: GraphDef, fused: GraphDef, tolerance: float, options: Options
) -> Verification:
    if node := never_run(original):
        raise CannotVerifyError(
            f"{model} has a {node.op} node, {node.name}, which reaches outside the graph and so is never run; "
            "fuse it without verifying"
        )
    with if_large(options.progress, len(original.node), original.ByteSize())(3) as start:
        start("Verifying: loading our nodes into TensorFlow")
        import_module("tbe_ops.tensorflow")  # this takes a C++ compiler, which fusing alone does not
        start("Verifying: running the original")
        graph, unread = _seeded(original, model), sinks(original)
        outputs = [tensor.name for op in _always_run(graph) if op.name in unread for tensor in op.outputs]
        feeds, expected = _run_original(model, graph, outputs, options)
        start("Verifying: running the fused graph")
        fused_graph = _seeded(fused, model)
        try:
            actual = _run(fused_graph, feeds, outputs)
        except tf.errors.OpError as error:
            raise CannotVerifyError(f"TensorFlow does not run the fused graph: {first_cause(error)}") from error
    reached = _after_our_nodes(fused_graph)
    affected = [name.removesuffix(":0") for name in outputs if name.partition(":")[0] in reached]
    result = compare(
        expected,
        actual,
        tolerance=tolerance,
        affected=affected,
        run_again=lambda: _run(graph, feeds, outputs),
        run_nudged=lambda: _run(_seeded(_nudged(fused), model), feeds, outputs),
    )
    return replace(result, inputs={name: array.shape for name, array in feeds.items()})


def _run_original(model: Path, graph: tf.Graph, outputs: list[str], options: Options) -> tuple[Feeds, Outputs]:
    """Inputs that it takes, and its outputs."""
    inputs = [
        Input(
            tensor.op.name,
            np.dtype(tensor.dtype.as_numpy_dtype) if tensor.dtype.is_numpy_compatible else None,
            None if tensor.shape.rank is None else tensor.shape.as_list(),
        )
        for tensor in read_inputs(graph)
    ]
    failures = []
    try:
        for feeds in samples(model, inputs, options):
            try:
                return feeds, _run(graph, feeds, outputs)
            except tf.errors.OpError as error:
                failures.append(f"{model} does not run on these inputs ({described(feeds)}): {first_cause(error)}")
    except CannotVerifyError as error:
        raise ArgumentError(str(error)) from None
    raise ArgumentError(
        f"cannot verify: {failures[0]}; give others with --input-shape or --inputs, or fuse it without verifying"
    )


def _always_run(graph: tf.Graph) -> list[tf.Operation]:
    """Not the placeholders, nor the nodes in a branch or a loop, whose values cannot be fetched."""
    depths: dict[str, int] = {}
    for op in graph.get_operations():
        sources = (*(tensor.op for tensor in op.inputs), *op.control_inputs)
        depth = max((depths.get(source.name, 0) for source in sources), default=0)
        is_loop_head = op.type == "Merge" and any(source.type == "Enter" for source in sources)
        depths[op.name] = depth + (0 if is_loop_head else _NESTING.get(op.type, 0))
    return [op for op in graph.get_operations() if depths[op.name] <= 0 and op.type != "Placeholder"]


def _after_our_nodes(graph: tf.Graph) -> set[str]:
    pending, reached = [op for op in graph.get_operations() if op.type in OUR_TYPES], set()
    while pending:
        if (op := pending.pop()).name not in reached:
            reached.add(op.name)
            pending += [reader for tensor in op.outputs for reader in tensor.consumers()]
    return reached


def _seeded(graph_def: GraphDef, model: Path) -> tf.Graph:
    """Both graphs must draw the same numbers."""
    copy = GraphDef()
    copy.CopyFrom(graph_def)
    for node in all_nodes(copy):
        if "seed" in node.attr:
            node.attr["seed"].i = 1
    return import_graph(copy, model)


def _nudged(graph_def: GraphDef) -> GraphDef:
    copy = GraphDef()
    copy.CopyFrom(graph_def)
    for node in [each for each in copy.node if each.op in OUR_TYPES]:
        dtype = node.attr[f"T_{OUR_TYPES[node.op].inputs[0].name}"]
        value = {"tensor": tf.make_tensor_proto(nudge_factor(tf.as_dtype(dtype.type).as_numpy_dtype))}
        x, name = node.input[0], f"{node.name}/tbe_ops_nudge"
        # The control edge keeps the constant inside a loop.
        copy.node.add(name=f"{name}/by", op="Const", input=[f"^{node_name(x)}"], attr={"dtype": dtype, "value": value})
        node.input[0] = copy.node.add(name=name, op="Mul", input=[x, f"{name}/by"], attr={"T": dtype}).name
    return copy


def _run(graph: tf.Graph, feeds: Feeds, outputs: Sequence[str]) -> dict[str, Any]:
    """The values of the named tensors, or None for what is no array, given those of the named placeholders."""
    fetched = {name: name for name in outputs if graph.get_tensor_by_name(name).dtype.is_numpy_compatible}
    with plain_session(graph) as session:
        values = session.run(fetched, {f"{name}:0": value for name, value in feeds.items()})
    return {name.removesuffix(":0"): np.asarray(values[name]) if name in values else None for name in outputs}
