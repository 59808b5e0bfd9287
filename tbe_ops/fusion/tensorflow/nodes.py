"""Writing fused nodes into a GraphDef. Each takes the name of the node whose value it gives, so readers stay as is."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tbe_ops.fusion.support import form_on_chip
from tbe_ops.fusion.tensorflow.graph_def import GraphDef, NodeDef, drop_dead_nodes
from tbe_ops.operators.registry import operator_of
from tbe_ops.patterns.tensorflow.recogniser import PlannedNode

AttrValue: TypeAlias = tf.compat.v1.AttrValue


def rewrite(graph_def: GraphDef, fusions: Sequence[PlannedNode], outputs: Collection[str], soc: str | None) -> None:
    """With `soc`, a node may become that chip's form of its operator."""
    nodes = {node.name: node for node in graph_def.node}
    for fusion in map(_with_stated_width, fusions):
        fused = nodes[fusion.outputs[0].op.name]
        inner = {op.name for op in fusion.match.inner}
        awaited = {awaited.name for op in fusion.match.inner + fusion.match.copies for awaited in op.control_inputs}
        controls = [f"^{name}" for name in sorted(awaited - inner)]
        inputs = [
            _reference(value) if tf.is_tensor(value) else _add_constant(graph_def, nodes, fused, value, controls)
            for value in fusion.inputs
        ]
        op_type, added = form_on_chip(fusion.op_type, fusion.operands(), fusion.attributes, soc)
        attributes = _attributes(replace(fusion, op_type=op_type, attributes={**fusion.attributes, **added}))
        _overwrite(fused, op_type, inputs + controls, attributes)
        for index, tensor in enumerate(fusion.outputs[1:], 1):
            _overwrite(nodes[tensor.op.name], "Identity", [f"{fused.name}:{index}"], {"T": _type(tensor)})
        _move_shape_readers(fusion, nodes)
    drop_dead_nodes(graph_def, outputs)


def _with_stated_width(fusion: PlannedNode) -> PlannedNode:
    """Give an absent weight its neutral value, since a kernel needs the sizes of the axes that the weight spans.

    ATC loses x's sizes at a Reshape to a partly open shape, but never a weight's.
    """
    x: Any = fusion.inputs[0]
    absent = operator_of(fusion.op_type).declaration.inputs[len(fusion.inputs) :]
    if not absent or absent[0].neutral is None or x.shape.is_fully_defined() or x.op.type == "Placeholder":
        return fusion
    width = [x.shape[axis] for axis in fusion.attributes.get(absent[0].forms[0].source, ())]
    if not width or None in width:
        return fusion
    return replace(fusion, inputs=(*fusion.inputs, np.full(width, absent[0].neutral, x.dtype.as_numpy_dtype)))


def _reference(tensor: tf.Tensor) -> str:
    return tensor.name.removesuffix(":0")


def _type(value: Any) -> AttrValue:
    return AttrValue(type=tf.as_dtype(value.dtype).as_datatype_enum)


def _overwrite(node: NodeDef, op_type: str, inputs: list[str], attributes: dict[str, AttrValue]) -> None:
    node.CopyFrom(NodeDef(name=node.name, op=op_type, device=node.device, input=inputs, attr=attributes))


def _add_constant(
    graph_def: GraphDef, nodes: dict[str, NodeDef], reader: NodeDef, value: Any, controls: list[str]
) -> str:
    """The control edges keep a constant inside its loop."""
    name = f"{reader.name}/parameter"
    while name in nodes:
        name += "_"
    attributes = {"dtype": _type(value), "value": AttrValue(tensor=tf.make_tensor_proto(value))}
    nodes[name] = graph_def.node.add(name=name, op="Const", input=controls, attr=attributes)
    return name


def _attributes(fusion: PlannedNode) -> dict[str, AttrValue]:
    """`T_<name>` for each required tensor, `T_optional` for the trailing list, and then op_info's attributes."""
    declaration = operator_of(fusion.op_type).declaration
    required = [tensor for tensor in declaration.inputs if not tensor.optional]
    typed = zip((*required, *declaration.outputs), (*fusion.inputs[: len(required)], *fusion.outputs), strict=True)
    attributes = {f"T_{tensor.name}": _type(value) for tensor, value in typed}
    if len(required) < len(declaration.inputs):
        types = [_type(value).type for value in fusion.inputs[len(required) :]]
        attributes["T_optional"] = AttrValue(list={"type": types})
    for attribute in declaration.attributes:
        value = fusion.attributes.get(attribute.name, attribute.default)
        if attribute.type == "listInt":
            attributes[attribute.name] = AttrValue(list={"i": value})
        else:
            field = {"int": "i", "float": "f", "bool": "b", "str": "s"}[attribute.type]
            attributes[attribute.name] = AttrValue(**{field: value.encode() if field == "s" else value})
    return attributes


def _move_shape_readers(fusion: PlannedNode, nodes: dict[str, NodeDef]) -> None:
    """The search has made sure that every intermediate value whose shape is read has x's."""
    x = fusion.match.tensors["x"]
    for op in fusion.match.inner:
        for reader in op.outputs[0].consumers():
            if reader.type == "Shape" and op is not fusion.outputs[0].op:
                nodes[reader.name].input[0] = _reference(x)
                nodes[reader.name].attr["T"].CopyFrom(_type(x))
