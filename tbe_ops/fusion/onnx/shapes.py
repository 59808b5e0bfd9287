"""Symbolic shapes for every value, kept in `Value.meta` so that the model's own annotations stay as they are.

ONNX's inference loses a size at the first Reshape to -1 or Slice with a computed bound, and ONNX Runtime's either
gives up or takes broadcast sizes for equal. A rewrite needs proof, so this adds exact rules to ONNX's.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import onnx
import sympy
from onnxscript import ir

from tbe_ops.core.declarations import packaged_declarations
from tbe_ops.fusion.onnx.already_fused import declared_outputs
from tbe_ops.fusion.onnx.shape_rules import RULES, Description, vendor_outputs
from tbe_ops.patterns import FOLDING_BUDGET
from tbe_ops.patterns.onnx import shape_arithmetic
from tbe_ops.patterns.onnx.values import Value, constant, operands, sizes, subgraphs
from tbe_ops.patterns.sizes import Resolver, SymbolicShape, bounded, named, unknown

_OURS = {each.op_type for each in packaged_declarations().values()}


def infer(model: ir.Model) -> None:
    """Never refuses a model: what cannot be worked out stays unknown."""
    _Inference(model.opset_imports[""]).visit(model.graph)


def resolver(model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> Resolver:
    """For the sizes that `infer` found, at these shapes of the inputs."""
    return Resolver({str(value.name): sizes(value) for value in model.graph.inputs}, shapes)


class _Inference:
    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.budget = FOLDING_BUDGET
        self.by_name: dict[str, Any] = {}
        self.names: dict[Any, str] = {}

    def visit(self, graph: ir.Graph) -> None:
        for value in graph.inputs:
            _record(value, None, None)
        for value in graph.initializers.values():
            if not value.is_graph_input():  # or else it is only a default
                _record_tensor(value, value.const_value)
        for node in graph:
            for subgraph in subgraphs(node):
                self.visit(subgraph)
            # A node that would fail, such as a Gather out of range, is valid in a branch that is never taken.
            with suppress(Exception):
                self._visit_node(node)
            for output in node.outputs:
                if "dtype" not in output.meta:
                    _record(output, None, None)

    def _visit_node(self, node: ir.Node) -> None:
        is_standard = node.domain == "" and onnx.defs.has(node.op_type, self.opset)
        if is_standard and node.op_type == "Constant":
            _record_tensor(node.outputs[0], ir.convenience.get_const_tensor(node.outputs[0]))
            return
        if is_standard:
            described = _branch_outputs(node) if node.op_type == "If" else self._standard_outputs(node)
        else:
            described = declared_outputs(node) if node.domain == "" and node.op_type in _OURS else vendor_outputs(node)
        for output, (dtype, shape) in zip(node.outputs, described, strict=False):
            _record(output, dtype, shape)
        if is_standard and described:
            shape_arithmetic.evaluate(node)
            self.budget -= shape_arithmetic.fold(node, self.opset, self.budget)

    def _standard_outputs(self, node: ir.Node) -> list[Description]:
        inputs = [value for value in operands(node) if value is not None]
        if subgraphs(node) or not all(value.meta.get("dtype") for value in inputs):
            return []
        types = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, self.opset),
            ir.serde.serialize_node(node),
            {value.name: self._type_of(value) for value in inputs},
            {v.name: onnx.numpy_helper.from_array(array) for v in inputs if (array := constant(v)) is not None},
            opset_imports=[onnx.helper.make_opsetid("", self.opset)],
        )
        described: list[Description] = []
        for output in node.outputs:
            tensor = types[output.name].tensor_type if output.name in types else onnx.TypeProto.Tensor()
            found = self._sizes_of(tensor.shape) if tensor.HasField("shape") else None
            if node.op_type in RULES and all(sizes(value) is not None for value in inputs):
                found = RULES[node.op_type](node, found) or found
            described.append((ir.DataType(tensor.elem_type) if tensor.elem_type else None, found))
        return described

    def _type_of(self, value: Value) -> Any:
        known = sizes(value)
        shape = None if known is None else [int(size) if size.is_Integer else self._name(size) for size in known]
        return onnx.helper.make_tensor_type_proto(int(value.meta.get("dtype") or 0), shape)

    def _name(self, size: Any) -> str:
        name = self.names.setdefault(size, f"size {len(self.names)}")
        self.by_name[name] = size
        return name

    def _sizes_of(self, shape: Any) -> SymbolicShape:
        return tuple(
            sympy.Integer(d.dim_value) if d.HasField("dim_value") else self.by_name.get(d.dim_param) for d in shape.dim
        )


def _branch_outputs(node: ir.Node) -> list[Description]:
    """What the two branches agree on."""
    described: list[Description] = []
    for first, second in zip(*(graph.outputs for graph in subgraphs(node)), strict=True):
        a, b = sizes(first), sizes(second)
        shape = None
        if a is not None and b is not None and len(a) == len(b):
            shape = tuple(size if size == other else None for size, other in zip(a, b, strict=True))
        described.append((first.meta.get("dtype"), shape))
    return described


def _record(value: Value, dtype: ir.DataType | None, found: SymbolicShape | None) -> None:
    """What inference left open is taken from the model's annotation."""
    if not isinstance(value.type, ir.TensorType | None):
        return
    value.meta["dtype"] = dtype or value.dtype
    declared = None if value.shape is None else [_declared(size) for size in value.shape]
    if found is None:
        found = None if declared is None else tuple(declared)
    elif declared is not None and len(declared) == len(found):
        found = tuple(other if size is None else size for size, other in zip(found, declared, strict=True))
    if found is not None:
        value.meta["sizes"] = tuple(unknown() if size is None else bounded(size) for size in found)


def _record_tensor(value: Value, tensor: Any) -> None:
    value.meta.update(dtype=tensor.dtype, sizes=tuple(map(sympy.Integer, tensor.shape.numpy())))
    shape_arithmetic.remember(value, tensor)


def _declared(size: Any) -> Any:
    if isinstance(size, int):
        return sympy.Integer(size) if size >= 0 else None
    return None if size.value in (None, "", "?", "-1", "None") else named(size.value)
