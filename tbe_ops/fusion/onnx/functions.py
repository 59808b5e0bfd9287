"""Model-local functions that define our nodes in standard operators, for runtimes that do not know them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import onnx
from onnxscript import ir

from tbe_ops.operators.registry import operator_of
from tbe_ops.patterns.graph import FLOATS
from tbe_ops.patterns.onnx.body import Body
from tbe_ops.patterns.onnx.values import DOMAIN

_FUNCTIONS_IR, _OVERLOADS_IR = 8, 10


def add_functions(model: ir.Model, nodes: Sequence[ir.Node]) -> None:
    """A body cannot branch on a string or on an absent input, so each different use of a type gets an overload."""
    bodies: dict[str, dict[bytes, list[ir.Node]]] = defaultdict(lambda: defaultdict(list))
    for node in nodes:
        bodies[node.op_type][_function(node, model.opset_imports[""]).SerializeToString()].append(node)
    for variants in bodies.values():
        model.ir_version = max(model.ir_version, _OVERLOADS_IR if len(variants) > 1 else _FUNCTIONS_IR)
        for index, (body, callers) in enumerate(variants.items()):
            function = ir.serde.deserialize_function(onnx.FunctionProto.FromString(body))
            function.overload = f"form{index}" if len(variants) > 1 else ""
            model.functions[function.identifier()] = function
            for node in callers:
                node.overload = function.overload


def _function(node: ir.Node, opset: int) -> Any:
    operator = operator_of(node.op_type)
    declaration = operator.declaration
    places = dict(zip((tensor.name for tensor in declaration.inputs), node.meta["operands"], strict=False))
    given = {name: operand for name, operand in places.items() if operand}
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    body = Body(opset)
    wide = {name: body.cast(name, x.dtype, "float32") if x.dtype in FLOATS else name for name, x in given.items()}
    results = getattr(operator.required_part("onnx_function"), operator.name)(body, wide, given, attributes)
    outputs = [tensor.name for tensor in declaration.outputs]
    dtypes = declaration.output_dtypes({name: x.dtype for name, x in given.items()}, attributes)
    for name, result, dtype in zip(outputs, results, dtypes, strict=False):
        body.rename(body.cast(result, "float32", dtype), name)
    imports = [onnx.helper.make_opsetid("", opset)]
    return onnx.helper.make_function(DOMAIN, node.op_type, list(places), outputs, body.nodes, imports, list(attributes))
