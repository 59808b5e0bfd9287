"""Symbolic shapes for every value, kept in `Value.meta` so that the model's own annotations stay as they are.

ONNX's inference loses a size at the first Reshape to -1 or Slice with a computed bound, and ONNX Runtime's either
gives up or takes broadcast sizes for equal. A rewrite needs proof, so this adds exact rules to ONNX's.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
import sympy
from onnxscript import ir

from tbe_ops.core.declarations import packaged_declarations
from tbe_ops.fusion.onnx.already_fused import declared_outputs
from tbe_ops.patterns.onnx import shape_arithmetic
from tbe_ops.patterns.onnx.shape_arithmetic import elements, slices
from tbe_ops.patterns.onnx.values import SMALL, SymbolicShape, Value, attribute, constant, operands, sizes, subgraphs

_BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Where"),
    *("And", "Or", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"),
)

_OURS = {each.op_type for each in packaged_declarations().values()}


def infer(model: ir.Model) -> None:
    """Raises onnx.checker.ValidationError for a node that breaks its operator's schema."""
    _Inference(model).visit(model.graph)


def _unknown() -> Any:
    return sympy.Dummy(integer=True, positive=True)


class _Inference:
    def __init__(self, model: ir.Model) -> None:
        self.opset = model.opset_imports[""]
        self.inputs_override = model.ir_version >= 4  # before that, every initializer had to be listed as an input
        self.by_name: dict[str, Any] = {}
        self.names: dict[Any, str] = {}

    def visit(self, graph: ir.Graph) -> None:
        for value in graph.inputs:
            self._record(value, None, None)
        for value in graph.initializers.values():
            if not (value.is_graph_input() and self.inputs_override):
                self._record_tensor(value, value.const_value)
        for node in graph:
            for subgraph in subgraphs(node):
                self.visit(subgraph)
            self._visit_node(node)

    def _visit_node(self, node: ir.Node) -> None:
        is_standard = node.domain == "" and onnx.defs.has(node.op_type, self.opset)
        if is_standard and node.op_type == "Constant" and "sparse_value" not in node.attributes:
            self._record_tensor(node.outputs[0], ir.convenience.get_const_tensor(node.outputs[0]))
            return
        if node.domain == "" and node.op_type in _OURS:
            for output, (dtype, shape) in zip(node.outputs, declared_outputs(node), strict=True):
                self._record(output, dtype, shape)
            return
        types = self._ask_onnx(node) if is_standard and not subgraphs(node) else {}
        for output in node.outputs:
            tensor = types[output.name].tensor_type if output.name in types else onnx.TypeProto.Tensor()
            found = self._sizes_of(tensor.shape) if tensor.HasField("shape") else None
            if types and node.op_type in _RULES and all(sizes(v) is not None for v in operands(node) if v is not None):
                found = _RULES[node.op_type](node, found) or found
            self._record(output, ir.DataType(tensor.elem_type) if tensor.elem_type else None, found)
        if types:
            shape_arithmetic.evaluate(node)

    def _ask_onnx(self, node: ir.Node) -> Mapping[Any, Any]:
        inputs = [value for value in operands(node) if value is not None]
        types = {value.name: self._type_of(value) for value in inputs}
        data = {v.name: onnx.numpy_helper.from_array(array) for v in inputs if (array := constant(v)) is not None}
        schema, proto = onnx.defs.get_schema(node.op_type, self.opset), ir.serde.serialize_node(node)
        if not all(value.meta.get("dtype") for value in inputs):
            return {}
        try:
            return onnx.shape_inference.infer_node_outputs(
                schema, proto, types, data, opset_imports=[onnx.helper.make_opsetid("", self.opset)]
            )
        except onnx.shape_inference.InferenceError:
            return {}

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

    def _record(self, value: Value, dtype: ir.DataType | None, found: SymbolicShape | None) -> None:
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
            value.meta["sizes"] = tuple(_unknown() if size is None else size for size in found)

    def _record_tensor(self, value: Value, tensor: Any) -> None:
        value.meta.update(dtype=tensor.dtype, sizes=tuple(map(sympy.Integer, tensor.shape.numpy())))
        if tensor.size <= SMALL and tensor.dtype != ir.DataType.STRING:
            value.meta["constant"] = np.array(tensor.numpy())


def _declared(size: Any) -> Any:
    if isinstance(size, int):
        return sympy.Integer(size) if size >= 0 else None
    is_named = size.value not in (None, "", "?", "-1", "None")
    return sympy.Symbol(size.value, integer=True, positive=True) if is_named else None


def _shape(value: Value) -> SymbolicShape:
    return sizes(value) or ()


def _broadcast(*shapes: SymbolicShape) -> SymbolicShape:
    rank = max(map(len, shapes))
    result = []
    for column in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        distinct = {size for size in column if size != 1}
        known = [size for size in distinct if size.is_Integer]
        result.append(known[0] if known else sympy.Max(*distinct) if distinct else sympy.Integer(1))
    return tuple(result)


def _requested(value: Value) -> SymbolicShape | None:
    """The contents of a shape operand."""
    found = elements(value)
    return (
        None
        if found is None
        else tuple(size if size.is_positive or size.is_Integer else _unknown() for size in found.flat)
    )


def _elementwise(node: ir.Node, found: SymbolicShape | None) -> SymbolicShape:
    return _broadcast(*map(_shape, operands(node)))


def _matmul(node: ir.Node, found: SymbolicShape | None) -> SymbolicShape | None:
    left, right = map(_shape, operands(node))
    return (*_broadcast(left[:-2], right[:-2]), left[-2], right[-1]) if min(len(left), len(right)) > 1 else None


def _reshape(node: ir.Node, found: SymbolicShape | None) -> SymbolicShape | None:
    x, shape = operands(node)
    if (wanted := _requested(shape)) is None:
        return None
    before, copies_zero = _shape(x), not attribute(node, "allowzero")
    after = [before[i] if size == 0 and copies_zero and i < len(before) else size for i, size in enumerate(wanted)]
    others = math.prod(size for size in after if size != -1)
    return tuple(size if size != -1 else sympy.Mul(*before) / others if others != 0 else None for size in after)


def _expand(node: ir.Node, found: SymbolicShape | None) -> SymbolicShape | None:
    x, shape = operands(node)
    wanted = _requested(shape)
    return wanted and _broadcast(_shape(x), wanted)


def _tile(node: ir.Node, found: SymbolicShape | None) -> SymbolicShape | None:
    x, repeats = operands(node)
    counts = _requested(repeats)
    return counts and tuple(size * count for size, count in zip(_shape(x), counts, strict=False))


def _range(node: ir.Node, found: SymbolicShape | None) -> SymbolicShape | None:
    start, limit, step = (None if (array := elements(value)) is None else array.item() for value in operands(node))
    if start is None or limit is None or step != 1:
        return None
    return (limit - start,) if (limit - start).is_positive else None


def _concat(node: ir.Node, found: SymbolicShape | None) -> SymbolicShape | None:
    if not found:
        return None
    axis = attribute(node, "axis") % len(found)
    return (*found[:axis], sum(_shape(value)[axis] for value in operands(node)), *found[axis + 1 :])


def _slice(node: ir.Node, found: SymbolicShape | None) -> SymbolicShape | None:
    if (bounds := slices(node)) is None:
        return None
    result = list(_shape(operands(node)[0]))
    for axis, (start, end, step) in bounds.items():
        is_plain = step.is_Integer and step > 0 and None not in (start, end) and (end - start).is_nonnegative
        result[axis] = sympy.ceiling((end - start) / step) if is_plain else found[axis] if found else None
    return tuple(result)


_RULES: dict[str, Callable[[ir.Node, SymbolicShape | None], SymbolicShape | None]] = {
    **dict.fromkeys(_BROADCASTING, _elementwise),
    "Concat": _concat,
    "ConstantOfShape": lambda node, found: _requested(operands(node)[0]),
    "Expand": _expand,
    "MatMul": _matmul,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Tile": _tile,
}
