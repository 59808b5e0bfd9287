"""Importing a GraphDef that has our nodes without registering their types, which would take a C++ compiler."""

import string
import sys
from pathlib import Path
from typing import Any

import tensorflow as tf

from tbe_ops.core.declarations import Declaration
from tbe_ops.fusion.tensorflow.graph_def import GraphDef, NodeDef, import_graph
from tbe_ops.fusion.tensorflow.nodes import AttrValue, attribute_value
from tbe_ops.patterns.graph import OUR_TYPES

_ATTRIBUTE_TYPES = {"listInt": "list(int)", "str": "string"}


def import_with_our_nodes(graph_def: GraphDef, model: Path) -> tf.Graph:
    """Each is a call of a function that gives only the right dtypes and shapes. The graph serves to search."""
    types = sorted({node.op for node in graph_def.node} & OUR_TYPES.keys())
    if not types or "tbe_ops.tensorflow" in sys.modules:
        return import_graph(graph_def, model)
    calling = GraphDef()
    calling.CopyFrom(graph_def)
    for op_type in types:
        calling.library.function.add(signature=_signature(OUR_TYPES[op_type]), **_body(OUR_TYPES[op_type]))
    for node in calling.node:
        if declaration := OUR_TYPES.get(node.op):
            required = [node.attr[f"T_{each.name}"].type for each in declaration.inputs if not each.optional]
            node.attr["Tin"].list.type[:] = [*required, *node.attr["T_optional"].list.type]
            del node.attr["T_optional"]
            node.attr["equation"].s = _equation(node, declaration).encode()
    return import_graph(calling, model)


def _signature(declaration: Declaration) -> dict[str, Any]:
    """An OpDef. Its inputs are one list, since a function cannot take an empty one for those that are optional."""
    attributes: list[dict[str, Any]] = [
        *({"name": f"T_{each.name}", "type": "type"} for each in declaration.tensors if not each.optional),
        {"name": "Tin", "type": "list(type)"},
        {"name": "equation", "type": "string"},
        {"name": "absent", "type": "list(int)", "default_value": AttrValue(list={})},
    ]
    for each in declaration.attributes:
        kind = _ATTRIBUTE_TYPES.get(each.type, each.type)
        default = None if each.is_required else attribute_value(each, each.default)
        attributes.append({"name": each.name, "type": kind, "default_value": default})
    return {
        "name": declaration.op_type,
        # The list decides, but TensorFlow's Python reads `type` all the same.
        "input_arg": [{"name": "inputs", "type_list_attr": "Tin", "type": tf.float32.as_datatype_enum}],
        "output_arg": [{"name": each.name, "type_attr": f"T_{each.name}"} for each in declaration.outputs],
        "attr": attributes,
    }


def _body(declaration: Declaration) -> dict[str, Any]:
    """An output has a shape if an input has the same, or if it is a product's."""
    nodes: list[NodeDef] = []

    def add(op: str, inputs: list[str], **attributes: str | int) -> str:
        """A string names an attribute of the call."""
        values = {k: AttrValue(placeholder=v) if isinstance(v, str) else AttrValue(i=v) for k, v in attributes.items()}
        nodes.append(NodeDef(name=f"n{len(nodes)}", op=op, input=inputs, attr=values))
        return f"{nodes[-1].name}:{'y' if op == 'Cast' else 'output'}"

    unpacked = add("IdentityN", ["inputs"], T="Tin")
    inputs = {each.name: f"{unpacked}:{place}" for place, each in enumerate(declaration.inputs) if not each.optional}
    results = {}
    for output in declaration.outputs:
        if (like := output.forms[0].source) in inputs:
            value = inputs[like]
        elif factors := _factors(declaration):
            like = factors[0]
            value = add("Einsum", [inputs[name] for name in factors], equation="equation", N=2, T=f"T_{like}") + ":0"
        else:
            like, value = output.name, add("Placeholder", [], dtype=f"T_{output.name}") + ":0"
        results[output.name] = add("Cast", [value], SrcT=f"T_{like}", DstT=f"T_{output.name}") + ":0"
    return {"node_def": nodes, "ret": results}


def _factors(declaration: Declaration) -> list[str]:
    """For an operator of the Cube, the two inputs whose sizes have names."""
    named = [each.name for each in declaration.inputs if not each.optional and each.forms[0].terms]
    return named if declaration.uses_cube and len(named) == 2 else []


def _equation(node: NodeDef, declaration: Declaration) -> str:
    """Einsum's, from the factors' and the output's forms that the node's flags choose."""
    if not (factors := _factors(declaration)):
        return ""
    flags = {a.name: node.attr[a.name].b if a.name in node.attr else a.default for a in declaration.attributes}
    letters, labels = {"...": "..."}, []
    for tensor in (*(each for each in declaration.inputs if each.name in factors), declaration.outputs[0]):
        form = next(each for each in tensor.forms if all(flags[name] == value for name, value in each.conditions))
        labels.append("".join(letters.setdefault(term.text, string.ascii_letters[len(letters)]) for term in form.terms))
    return "{},{}->{}".format(*labels)
