"""A GraphDef that has our nodes."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import tensorflow as tf

from tbe_ops.core.files import replacing
from tbe_ops.core.input_shapes import InputShapes
from tbe_ops.fusion.fused_nodes import FusedNode, NodeInput
from tbe_ops.fusion.support import reported_type
from tbe_ops.fusion.tensorflow.graph_def import GraphDef, NodeDef, import_graph, input_shapes, node_name
from tbe_ops.operators.registry import operator_of
from tbe_ops.patterns.graph import OUR_TYPES


class FusedGraphDef:
    """A node states its inputs' dtypes, but not their shapes. So no size is checked, and none can be stated."""

    def __init__(self, path: Path, graph_def: GraphDef) -> None:
        self._path, self._graph_def = path, graph_def
        self.ours = [node for node in graph_def.node if node.op in OUR_TYPES]

    def counts(self) -> dict[str, int]:
        return dict(Counter(sorted(reported_type(node.op_type, node.attributes) for node in self.nodes({}))))

    def input_shapes(self) -> dict[str, tuple[int, ...] | None]:
        """TensorFlow may not know our nodes, so it gets only the inputs."""
        nodes = self._graph_def.node
        sources = {node_name(name) for node in nodes for name in node.input}
        placeholders = [node for node in nodes if node.op == "Placeholder" and node.name in sources]
        alone = GraphDef(node=placeholders, versions=self._graph_def.versions)
        for node in alone.node:  # colocation and control edges name other nodes
            node.attr.pop("_class", None)
            del node.input[:]
        graph = import_graph(alone, self._path)
        return input_shapes([op.outputs[0] for op in graph.get_operations()])

    def nodes(self, shapes: InputShapes) -> list[FusedNode]:
        return list(map(_as_fused_node, self.ours))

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
