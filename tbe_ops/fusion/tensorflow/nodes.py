"""Writing fused nodes into a GraphDef. Each takes the name of the node whose value it gives, so readers stay as is."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tbe_ops.core.declarations import Attribute
from tbe_ops.fusion.search import Fusion
from tbe_ops.fusion.support import form_on_chip
from tbe_ops.fusion.tensorflow.graph_def import GraphDef, NodeDef, drop_dead_nodes
from tbe_ops.operators.registry import operator_of
from tbe_ops.patterns.graph import Tensor
from tbe_ops.patterns.match import build, unit_axes
from tbe_ops.patterns.tensorflow.constants import constant

AttrValue: TypeAlias = tf.compat.v1.AttrValue


def rewrite(graph_def: GraphDef, fusions: Sequence[Fusion], outputs: Collection[str], soc: str | None) -> None:
    """With `soc`, a node may become that chip's form of its operator."""
    nodes = {node.name: node for node in graph_def.node}
    for fusion in fusions:
        _Writer(graph_def, nodes, fusion).write(soc)
    drop_dead_nodes(graph_def, outputs)


class _Writer:
    def __init__(self, graph_def: GraphDef, nodes: dict[str, NodeDef], fusion: Fusion) -> None:
        self._graph_def, self._nodes, self._fusion = graph_def, nodes, fusion
        self._name = fusion.outputs[0].value.op.name
        awaited = {op.name for step in (*fusion.replaced, *fusion.passed) for op in step.origin.node.control_inputs}
        self._controls = [f"^{name}" for name in sorted(awaited - {step.origin.name for step in fusion.replaced})]

    def write(self, soc: str | None) -> None:
        fusion = self._fusion
        for reader, x in fusion.shape_readers():
            self._nodes[reader.origin.name].input[0] = self._reference(x)
            self._nodes[reader.origin.name].attr["T"].CopyFrom(_type(x))
        inputs = [*fusion.inputs, *_stated_width(fusion)]
        op_type, added = form_on_chip(fusion.op_type, [each.type for each in inputs], fusion.attributes, soc)
        attributes = _attributes(op_type, inputs, fusion.outputs, {**fusion.attributes, **added})
        self._overwrite(self._name, op_type, [*map(self._reference, inputs), *self._controls], attributes)
        for index, tensor in enumerate(fusion.outputs[1:], 1):
            self._overwrite(tensor.value.op.name, "Identity", [f"{self._name}:{index}"], {"T": _type(tensor)})

    def _overwrite(self, name: str, op_type: str, inputs: list[str], attributes: dict[str, AttrValue]) -> None:
        node = self._nodes[name]
        node.CopyFrom(NodeDef(name=name, op=op_type, device=node.device, input=inputs, attr=attributes))

    def _reference(self, tensor: Tensor) -> str:
        """An operand that the graph lacks is built."""
        if tensor.value is not None or not (step := tensor.step):
            return tensor.value.name.removesuffix(":0")
        if step.kind == "full":
            return self._constant(np.full(tensor.type.shape or (), step["value"]), tensor.dtype)
        if step.kind == "concat":
            parts = [*map(self._reference, step.inputs), self._constant(step["axis"], "int32")]
            return self._node("ConcatV2", parts, T=_type(tensor), N=AttrValue(i=len(step.inputs)))
        before = step.inputs[0]
        if step.kind == "cast":
            return self._node("Cast", [self._reference(before)], SrcT=_type(before), DstT=_type(tensor))
        if step.kind == "repeat":
            node = step["step"].origin.node.node_def
            others = [name for name in node.input[1:] if not name.startswith("^")]
            attributes = {name: value for name, value in node.attr.items() if not name.startswith("_")}
            return self._node(node.op, [self._reference(before), *others], **attributes | {"T": _type(tensor)})
        if before.value is not None and (array := constant(before.value)) is not None:
            return self._constant(array.reshape(tensor.type.shape or ()), tensor.dtype)
        name = self._reference(before)
        dropped, missing = unit_axes(before.shape or (), tensor.shape or ())
        if dropped:
            name = self._node("Squeeze", [name], T=_type(tensor), squeeze_dims=AttrValue(list={"i": dropped}))
        for axis in missing:
            name = self._node("ExpandDims", [name, self._constant(axis, "int32")], T=_type(tensor))
        return name

    def _constant(self, array: Any, dtype: str | None) -> str:
        kind = tf.as_dtype(dtype)
        value = AttrValue(tensor=tf.make_tensor_proto(np.asarray(array).astype(kind.as_numpy_dtype)))
        # The control edges keep a constant inside its loop.
        return self._node("Const", self._controls, dtype=AttrValue(type=kind.as_datatype_enum), value=value)

    def _node(self, op_type: str, inputs: list[str], **attributes: AttrValue) -> str:
        name = f"{self._name}/{op_type}"
        while name in self._nodes:
            name += "_"
        self._nodes[name] = self._graph_def.node.add(name=name, op=op_type, input=inputs, attr=attributes)
        return name


def _stated_width(fusion: Fusion) -> list[Tensor]:
    """An absent weight with its neutral value, since a kernel needs the sizes of the axes that the weight spans.

    ATC loses x's sizes at a Reshape to a partly open shape, but never a weight's.
    """
    x = fusion.inputs[0]
    absent = operator_of(fusion.op_type).declaration.inputs[len(fusion.inputs) :]
    is_input = x.value is not None and x.value.op.type == "Placeholder"
    if not absent or absent[0].neutral is None or is_input or all(isinstance(size, int) for size in x.shape or ()):
        return []
    width = tuple((x.shape or ())[axis] for axis in fusion.attributes.get(absent[0].forms[0].source, ()))
    if not width or not all(isinstance(size, int) for size in width):
        return []
    return [build("full", [], Tensor(x.dtype, width), value=absent[0].neutral)]


def _type(tensor: Tensor) -> AttrValue:
    return AttrValue(type=tf.as_dtype(tensor.dtype).as_datatype_enum)


def _attributes(
    op_type: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], given: Mapping[str, Any]
) -> dict[str, AttrValue]:
    """`T_<name>` for each required tensor, `T_optional` for the trailing list, and then op_info's attributes."""
    declaration = operator_of(op_type).declaration
    required = [tensor for tensor in declaration.inputs if not tensor.optional]
    typed = zip((*required, *declaration.outputs), (*inputs[: len(required)], *outputs), strict=True)
    attributes = {f"T_{tensor.name}": _type(value) for tensor, value in typed}
    if len(required) < len(declaration.inputs):
        attributes["T_optional"] = AttrValue(list={"type": [_type(value).type for value in inputs[len(required) :]]})
    return attributes | {each.name: attribute_value(each, given[each.name]) for each in declaration.attributes}


def attribute_value(attribute: Attribute, value: Any) -> AttrValue:
    if attribute.type == "listInt":
        return AttrValue(list={"i": value})
    field = {"int": "i", "float": "f", "bool": "b", "str": "s"}[attribute.type]
    return AttrValue(**{field: value.encode() if field == "s" else value})
