"""Freezing a SavedModel. `tf.saved_model.load` would run whatever nodes the file names; this only restores weights."""

from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_from_session_graph
from tensorflow.python.grappler import tf_optimizer
from tensorflow.python.util import deprecation

from tbe_ops.core.errors import ArgumentError
from tbe_ops.fusion.tensorflow.graph_def import GraphDef, check_loadable, import_graph, node_name, with_names
from tbe_ops.fusion.tensorflow.sessions import first_cause, plain_session
from tbe_ops.fusion.tensorflow.side_effects import all_nodes, called_functions, never_run
from tbe_ops.patterns.graph import OUR_TYPES

_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_READER = "{}/Read/ReadVariableOp"  # where TensorFlow's freezing looks for a variable's value


def freeze_saved_model(folder: Path) -> GraphDef:
    """Its serving signature, with the inputs and outputs under that signature's names."""
    meta_graph = _meta_graph(folder)
    signature = _signature(meta_graph, folder)
    inputs = {node_name(tensor.name): name for name, tensor in sorted(signature.inputs.items())}
    outputs = dict(sorted(signature.outputs.items()))
    roots = [*inputs, *(node_name(tensor.name) for tensor in outputs.values())]
    serving = _needed_for(meta_graph.graph_def, roots, folder)
    check_loadable(serving, folder)
    if any(node.op in OUR_TYPES for node in all_nodes(serving)):
        import_module("tbe_ops.tensorflow")  # registers our nodes
    import_graph(serving, folder)  # for its errors, which Grappler would only log
    variables = [node for node in serving.node if node.op in _VARIABLES]
    with _restored(meta_graph, variables, folder) as session, deprecation.silence():
        try:
            frozen = convert_variables_to_constants_from_session_graph(session, _inlined(serving, roots), roots)
        except tf.errors.OpError as error:
            raise ArgumentError(f"{folder} cannot be frozen: {first_cause(error)}") from error
        except ValueError as error:
            raise ArgumentError(f"{folder} cannot be frozen: {error}") from error
    return with_names(frozen, inputs, {name: (tensor.name, tensor.dtype) for name, tensor in outputs.items()})


def _meta_graph(folder: Path) -> Any:
    path = folder / "saved_model.pb"
    try:
        graphs = saved_model_pb2.SavedModel.FromString(path.read_bytes()).meta_graphs
    except OSError as error:
        raise ArgumentError(f"{path}: cannot read it: {error.strerror}") from None
    except DecodeError:
        graphs = []
    if not graphs:
        raise ArgumentError(f"{path} is damaged, or is not a SavedModel; export it again")
    return next((graph for graph in graphs if list(graph.meta_info_def.tags) == ["serve"]), graphs[0])


def _signature(meta_graph: Any, folder: Path) -> Any:
    names = sorted(name for name in meta_graph.signature_def if not name.startswith("__"))
    if "serving_default" not in names and len(names) != 1:
        found = f"the signatures {', '.join(names)}" if names else "no signature"
        raise ArgumentError(
            f"{folder} has {found}, so it is not clear what can be frozen; save it with one named serving_default"
        )
    signature = meta_graph.signature_def["serving_default" if "serving_default" in names else names[0]]
    for name, tensor in (*signature.inputs.items(), *signature.outputs.items()):
        if not tensor.name:
            raise ArgumentError(f"{folder}: {name} is a sparse or ragged tensor; export the model with dense ones")
    return signature


def _needed_for(graph_def: GraphDef, roots: Iterable[str], folder: Path) -> GraphDef:
    nodes, needed, pending = {node.name: node for node in graph_def.node}, set(), list(roots)
    while pending:
        if (name := pending.pop()) not in nodes:
            raise ArgumentError(f"{folder} is damaged: it has no node {name!r}; export it again")
        if name not in needed:
            needed.add(name)
            pending += map(node_name, nodes[name].input)
    part = GraphDef(node=[node for node in graph_def.node if node.name in needed], versions=graph_def.versions)
    for node in part.node:
        node.ClearField("device")
        node.attr.pop("_class", None)  # it may name a node that is left out
    part.library.CopyFrom(graph_def.library)
    part.library.CopyFrom(type(part.library)(function=called_functions(part)))
    return part


def _restored(meta_graph: Any, variables: list[Any], folder: Path) -> tf.compat.v1.Session:
    """A session that holds the variables, and no node but those that restore and read them."""
    saver = meta_graph.saver_def
    if not variables:
        return plain_session(tf.Graph())
    roots = [*(node.name for node in variables), saver.restore_op_name, node_name(saver.filename_tensor_name)]
    restoring = _needed_for(meta_graph.graph_def, roots, folder)
    if node := never_run(restoring, allowed=["RestoreV2"]):
        raise ArgumentError(
            f"{folder}: restoring its weights would run a {node.op} node, {node.name}, which reaches outside the "
            "graph; if you trust the model, load it and freeze it yourself"
        )
    names = {node.name for node in restoring.node}
    for node in variables:
        if node.op == "VarHandleOp" and (name := _READER.format(node.name)) not in names:
            restoring.node.add(name=name, op="ReadVariableOp", input=[node.name], attr={"dtype": node.attr["dtype"]})
    session = plain_session(import_graph(restoring, folder))
    try:
        session.run(saver.restore_op_name, {saver.filename_tensor_name: str(folder.resolve() / "variables/variables")})
    except tf.errors.OpError as error:
        session.close()
        raise ArgumentError(f"{folder}: its weights cannot be read from variables/: {first_cause(error)}") from error
    return session


def _inlined(graph_def: GraphDef, roots: list[str]) -> GraphDef:
    """As `convert_variables_to_constants_v2` has Grappler do it. That runs no node."""
    for function in graph_def.library.function:
        function.attr.pop("api_implements", None)  # it marks a recurrent layer, and stops the inlining
    meta_graph = tf.compat.v1.MetaGraphDef(graph_def=graph_def)
    meta_graph.collection_def["train_op"].node_list.value.extend(roots)  # what to keep
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.min_graph_nodes = -1
    config.graph_options.rewrite_options.optimizers.append("function")
    return tf_optimizer.OptimizeGraph(config, meta_graph)
