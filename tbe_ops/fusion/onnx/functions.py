"""Model-local functions that define our nodes in standard operators, for runtimes that do not know them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnxscript import ir

from tbe_ops.fusion.onnx.fusion import DOMAIN
from tbe_ops.fusion.support import Operand
from tbe_ops.operators.registry import operator_of

_FUNCTIONS_IR, _OVERLOADS_IR = 8, 10
_AXES_AS_INPUT = {"ReduceMean": 18, "Unsqueeze": 13}  # since this opset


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


class _Body:
    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.nodes: list[Any] = []

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node. An operand that is not a name becomes a float32 or int64 constant."""
        if "axes" in attributes and self.opset >= _AXES_AS_INPUT[op_type]:
            inputs += (attributes.pop("axes"),)
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        output = f"v{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(op_type, names, [output], **attributes))
        return output

    def _constant(self, value: Any) -> str:
        array = np.array(value, "float32" if np.asarray(value).dtype.kind == "f" else "int64")
        return self("Constant", value=onnx.numpy_helper.from_array(array))

    def rename(self, old: str, new: str) -> None:
        for names in (names for node in self.nodes for names in (node.input, node.output)):
            names[:] = [new if name == old else name for name in names]

    def cast(self, value: str, before: str, after: str) -> str:
        return value if before == after else self("Cast", value, to=int(ir.DataType.from_numpy(np.dtype(after))))


def _function(node: ir.Node, opset: int) -> Any:
    declaration = operator_of(node.op_type).declaration
    given = dict(zip((tensor.name for tensor in declaration.inputs), node.meta["operands"], strict=False))
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    body = _Body(opset)
    wide = {name: name if name == "positions" else body.cast(name, o.dtype, "float32") for name, o in given.items()}
    define = {
        "FusedGeluMatMul": _gelu_matmul,
        "FusedRope": _rope,
        "FusedLayerNorm": _layer_norm,
        "FusedAddLayerNorm": _layer_norm,
    }
    results = define.get(node.op_type, _norm)(body, wide, given, attributes)
    outputs = [tensor.name for tensor in declaration.outputs]
    for name, result in zip(outputs, results, strict=False):
        body.rename(body.cast(result, "float32", given["x"].dtype), name)
    imports = [onnx.helper.make_opsetid("", opset)]
    return onnx.helper.make_function(DOMAIN, node.op_type, list(given), outputs, body.nodes, imports, list(attributes))


Names = Mapping[str, str]  # the inputs in float32, by op_info's names
Operands = Mapping[str, Operand]


def _gelu_matmul(op: _Body, inputs: Names, given: Operands, attributes: Mapping[str, Any]) -> list[str]:
    x, dtype = inputs["x"], given["x"].dtype
    if attributes["approximate"] == "tanh":
        cubic = op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715))
        gate = op("Tanh", op("Mul", cubic, (2 / np.pi) ** 0.5))
    else:
        gate = op("Erf", op("Div", x, 2**0.5))
    gelu = op("Mul", op("Mul", x, 0.5), op("Add", gate, 1.0))
    w = op("Transpose", inputs["w"], perm=[1, 0]) if attributes["transpose_w"] else inputs["w"]
    y = op("MatMul", op.cast(op.cast(gelu, "float32", dtype), dtype, "float32"), w)
    return [op("Add", y, inputs["bias"]) if "bias" in inputs else y]


def _layer_norm(op: _Body, inputs: Names, given: Operands, attributes: Mapping[str, Any]) -> list[str]:
    return _norm(op, inputs, given, attributes, centre=True)


def _norm(op: _Body, inputs: Names, given: Operands, attributes: Mapping[str, Any], centre: bool = False) -> list[str]:
    axes = list(attributes["axes"])  # counted from the end
    total = op("Add", inputs["x"], inputs["residual"]) if "residual" in inputs else inputs["x"]
    x = op("Sub", total, op("ReduceMean", total, axes=axes)) if centre else total
    variance = op("ReduceMean", op("Pow", x, 2.0), axes=axes)
    y = op("Div", x, op("Sqrt", op("Add", variance, attributes["epsilon"])))
    skipped = [axis - axes[0] for axis in range(axes[0], 0) if axis not in axes]
    for name, op_type in (("gamma", "Mul"), ("beta", "Add")):
        if name in inputs:
            y = op(op_type, y, op("Unsqueeze", inputs[name], axes=skipped) if skipped else inputs[name])
    return [y, total]


def _rope(op: _Body, inputs: Names, given: Operands, attributes: Mapping[str, Any]) -> list[str]:
    head, width = ((given[name].shape or ())[-1] for name in ("x", "cos"))
    rotated = attributes["rotary_dim"] or head
    distance = rotated // 2 if attributes["mode"] == "half" else 1  # between the two elements of a pair
    element = np.arange(rotated)
    is_second = element // distance % 2

    def table(name: str) -> str:
        rows = op("Gather", inputs[name], "positions") if "positions" in inputs else inputs[name]
        if width < rotated:
            rows = op("Gather", rows, element // (2 * distance) * distance + element % distance, axis=-1)
        return op("Unsqueeze", rows, axes=[attributes["layout"].index("N") - 4])

    x = inputs["x"] if rotated == head else op("Slice", inputs["x"], [0], [rotated], [3])
    partner = op("Gather", x, element + distance - 2 * distance * is_second, axis=3)
    signed_sin = op("Mul", table("sin"), 2.0 * is_second - 1)
    y = op("Add", op("Mul", x, table("cos")), op("Mul", partner, signed_sin))
    return [y if rotated == head else op("Concat", y, op("Slice", inputs["x"], [rotated], [head], [3]), axis=3)]
