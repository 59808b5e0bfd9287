"""Reading a frozen GraphDef, and the edits that do not depend on our operators."""

from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeAlias

import tensorflow as tf
from google.protobuf.message import DecodeError

from tbe_ops.core.declarations import UNKNOWN, packaged_declarations
from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.files import replacing
from tbe_ops.fusion.fused_nodes import FusedNode, InputShapes, NodeInput
from tbe_ops.fusion.report import AlreadyFusedError, Report
from tbe_ops.fusion.support import reported_type
from tbe_ops.operators.registry import operator_of

GraphDef: TypeAlias = tf.compat.v1.GraphDef
NodeDef: TypeAlias = tf.compat.v1.NodeDef

_VARIABLES = {"Variable", "VariableV2", "VarHandleOp", "ReadVariableOp"}
_FREEZE = "freeze it with convert_variables_to_constants_v2 and save the result's GraphDef in binary form"


def read(model: Path) -> GraphDef:
    try:
        graph_def = GraphDef.FromString(model.read_bytes())
    except DecodeError as error:
        raise ArgumentError(f"{model} is damaged, or is not a binary GraphDef; export it again") from error
    if not graph_def.node:
        raise ArgumentError(f"{model} holds no nodes; if it is a SavedModel, {_FREEZE}")
    ours = {declaration.op_type for declaration in packaged_declarations().values()}
    for node in graph_def.node:
        is_handle = node.op == "Placeholder" and "dtype" in node.attr and node.attr["dtype"].type == tf.resource
        if node.op in _VARIABLES or is_handle:
            raise ArgumentError(f"{model} is not frozen, since {node.name} is a variable; {_FREEZE}")
    if our_nodes := [node for node in graph_def.node if node.op in ours]:
        counts = Counter(sorted(reported_type(node.op, _as_fused_node(node).attributes) for node in our_nodes))
        # TensorFlow does not know our nodes here, so it gets only the inputs.
        sources = {node_name(name) for node in graph_def.node for name in node.input}
        placeholders = [node for node in graph_def.node if node.op == "Placeholder" and node.name in sources]
        graph = import_graph(GraphDef(node=placeholders, versions=graph_def.versions), model)
        inputs = input_shapes([op.outputs[0] for op in graph.get_operations()])
        fused = _FusedGraphDef(graph_def, our_nodes)
        raise AlreadyFusedError(model, Report("tensorflow", dict(counts), [], inputs=inputs), fused)
    return graph_def


class _FusedGraphDef:
    """A node states its inputs' dtypes, but not their shapes. So no size is checked, and none can be stated."""

    def __init__(self, graph_def: GraphDef, ours: list[NodeDef]) -> None:
        self._graph_def, self._ours = graph_def, ours

    def nodes(self, shapes: InputShapes) -> list[FusedNode]:
        return list(map(_as_fused_node, self._ours))

    def choose_forms(self, soc: str) -> bool:
        return False

    def loses_sizes(self) -> bool:
        return False

    def save_with_sizes(self, output: Path) -> None:
        with replacing(output) as draft:
            draft.write_bytes(self._graph_def.SerializeToString(deterministic=True))


def _as_fused_node(node: NodeDef) -> FusedNode:
    declaration, stated = operator_of(node.op).declaration, defaultdict(tf.compat.v1.AttrValue, node.attr)
    types = [stated[f"T_{each.name}"].type for each in declaration.inputs if not each.optional]
    types += stated["T_optional"].list.type
    count = sum(not name.startswith("^") for name in node.input)
    inputs: list[NodeInput | None] = [
        NodeInput(tf.as_dtype(code).name if code else None, None) for code in (types + [0] * count)[:count]
    ]
    for place in sorted(stated["absent"].list.i):
        inputs.insert(place, None)
    attributes = {each.name: _value(node.attr[each.name]) for each in declaration.attributes if each.name in node.attr}
    return FusedNode(node.name, node.op, inputs, attributes)


def _value(attribute: Any) -> Any:
    kind = attribute.WhichOneof("value") or "list"
    if kind == "s":
        return attribute.s.decode(errors="replace")
    return list(attribute.list.i) if kind == "list" else getattr(attribute, kind)


def import_graph(graph_def: GraphDef, model: Path) -> tf.Graph:
    """TensorFlow checks the graph and infers its static shapes. The operations come in topological order."""
    with tf.Graph().as_default() as graph:
        try:
            tf.graph_util.import_graph_def(graph_def, name="")
        except (ValueError, tf.errors.OpError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise ArgumentError(
                f"{model}: TensorFlow cannot load it ({cause}); export it again, with standard operators"
            ) from error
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
