"""Reading a frozen GraphDef, and the edits that do not depend on our operators."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TypeAlias

import tensorflow as tf
from google.protobuf.message import DecodeError

from tbe_ops.core.declarations import UNKNOWN
from tbe_ops.core.errors import ArgumentError
from tbe_ops.fusion.tensorflow.side_effects import never_loaded

GraphDef: TypeAlias = tf.compat.v1.GraphDef
NodeDef: TypeAlias = tf.compat.v1.NodeDef

_VARIABLES = {"Variable", "VariableV2", "VarHandleOp", "ReadVariableOp"}
_SHAPE_READERS = ("Shape", "ShapeN", "Size")
_FREEZE = "freeze it with convert_variables_to_constants_v2 and save the result's GraphDef in binary form"


def read_frozen(model: Path) -> GraphDef:
    try:
        graph_def = GraphDef.FromString(model.read_bytes())
    except DecodeError as error:
        raise ArgumentError(f"{model} is damaged, or is not a binary GraphDef; export it again") from error
    if not graph_def.node:
        raise ArgumentError(f"{model} holds no nodes; if it is a SavedModel, {_FREEZE}")
    for node in graph_def.node:
        is_handle = node.op == "Placeholder" and "dtype" in node.attr and node.attr["dtype"].type == tf.resource
        if node.op in _VARIABLES or is_handle:
            raise ArgumentError(f"{model} is not frozen, since {node.name} is a variable; {_FREEZE}")
    return graph_def


def check_loadable(graph_def: GraphDef, model: Path) -> None:
    if node := never_loaded(graph_def):
        raise ArgumentError(
            f"{model} has a {node.op} node, {node.name}, which calls foreign code or writes files; "
            "export the model with standard operators"
        )


def import_graph(graph_def: GraphDef, model: Path) -> tf.Graph:
    """TensorFlow checks the graph and infers its static shapes. The operations come in topological order."""
    # To fold a shape that turns out to be open, TensorFlow walks back to the inputs: for each Reshape, through all
    # layers. It stops at once at a node that has no kernel, and still takes a known shape from it.
    readers = [node for node in graph_def.node if node.op in _SHAPE_READERS and "_kernel" not in node.attr]
    for node in readers:
        node.attr["_kernel"].s = b"none"
    with tf.Graph().as_default() as graph:
        try:
            tf.graph_util.import_graph_def(graph_def, name="")
        except (ValueError, tf.errors.OpError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise ArgumentError(
                f"{model}: TensorFlow cannot load it ({cause}); export it again, with standard operators"
            ) from error
        finally:
            for node in readers:
                del node.attr["_kernel"]
    for node in readers:
        graph.get_operation_by_name(node.name)._clear_attr("_kernel")
    return graph


def read_inputs(graph: tf.Graph) -> list[tf.Tensor]:
    """The placeholders that something reads. Freezing a loop leaves others, which need no value."""
    return [op.outputs[0] for op in graph.get_operations() if op.type == "Placeholder" and op.outputs[0].consumers()]


def input_shapes(inputs: list[tf.Tensor]) -> dict[str, tuple[int, ...] | None]:
    shapes = {tensor.op.name: tensor.shape for tensor in inputs}
    return {
        name: None if shape.rank is None else tuple(UNKNOWN if size is None else size for size in shape)
        for name, shape in shapes.items()
    }


def node_name(reference: str) -> str:
    """From "name", "name:1" or "^name"."""
    return reference.removeprefix("^").partition(":")[0]


def sinks(graph_def: GraphDef) -> set[str]:
    """A GraphDef does not name its outputs. They are the nodes whose value nothing reads."""
    read_values = {node_name(name) for node in graph_def.node for name in node.input if not name.startswith("^")}
    awaited = {node_name(name) for node in graph_def.node for name in node.input if name.startswith("^")}
    unread = (node for node in graph_def.node if node.name not in read_values)
    return {node.name for node in unread if not (node.op in ("NoOp", "Assert") and node.name in awaited)}


def drop_idle_control_edges(graph_def: GraphDef) -> None:
    """Freezing leaves edges that wait for the former variables. A constant need not be waited for."""
    passive = [node for node in graph_def.node if node.op in ("Const", "Identity", "NoOp")]
    awaited = {node.name: set(map(node_name, node.input)) for node in passive}
    readers = defaultdict(list)
    for name, sources in awaited.items():
        for source in sources:
            readers[source].append(name)
    idle, ready = set(), [name for name, sources in awaited.items() if not sources]
    while ready:
        idle.add(source := ready.pop())
        for name in readers[source]:
            awaited[name].remove(source)
            if not awaited[name]:
                ready.append(name)
    for node in graph_def.node:
        node.input[:] = [name for name in node.input if not (name.startswith("^") and name[1:] in idle)]


def with_names(graph_def: GraphDef, inputs: Mapping[str, str], outputs: Mapping[str, tuple[str, int]]) -> GraphDef:
    """Rename the placeholders in `inputs`, and end the graph in a node for each output: a tensor and its dtype."""
    taken = {node.name for node in graph_def.node}

    def free(name: str, among: Collection[str]) -> str:
        while name in among:
            name += "_"
        return name

    wanted: dict[str, str] = {}
    for old, name in (*inputs.items(), *((f":{name}", name) for name in outputs)):  # no node's name has a colon
        wanted[old] = free(re.sub(r"[^\w./-]|^(?=[_/-])", "x", name, flags=re.ASCII), wanted.values())
    taken |= {*wanted.values()}
    renamed = {name: free(name, taken) for name in wanted.values()} | wanted
    for name, (tensor, dtype) in outputs.items():
        graph_def.node.add(name=f":{name}", op="Identity", input=[tensor]).attr["T"].type = dtype
    for node in graph_def.node:
        node.name = renamed.get(node.name, node.name)
        node.attr.pop("_class", None)  # colocation names other nodes
        node.input[:] = [each.replace(old := node_name(each), renamed.get(old, old), 1) for each in node.input]
    drop_dead_nodes(graph_def, [wanted[f":{name}"] for name in outputs])
    return graph_def


def drop_dead_nodes(graph_def: GraphDef, outputs: Collection[str]) -> None:
    """Keep the outputs, what they need, and every input."""
    nodes = {node.name: node for node in graph_def.node}
    live: set[str] = set()
    pending = [*outputs, *(node.name for node in graph_def.node if node.op == "Placeholder")]
    while pending:
        if (name := pending.pop()) not in live:
            live.add(name)
            pending.extend(map(node_name, nodes[name].input))
    for index in reversed(range(len(graph_def.node))):
        node = graph_def.node[index]
        if node.name not in live:
            del graph_def.node[index]
        elif "_class" in node.attr:  # colocation names other nodes
            groups = node.attr["_class"].list.s
            groups[:] = [group for group in groups if group.decode().removeprefix("loc:@") in live]
