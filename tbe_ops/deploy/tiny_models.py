"""An ONNX model and a GraphDef with one node of each operator, to try ATC's parsers on.

They are encoded here, so that the check needs neither framework. Field numbers are those of onnx.proto, and of
TensorFlow's graph.proto, node_def.proto and attr_value.proto.
"""

import struct
from collections.abc import Sequence
from typing import Any

from tbe_ops.backends.sim.binaries import Descriptor
from tbe_ops.deploy.cases import ChipCase

_OPSET = 13
_ONNX_DTYPES = {"float32": 1, "int32": 6, "int64": 7, "float16": 10, "bfloat16": 16}
_TENSORFLOW_DTYPES = {"float32": 1, "int32": 3, "int64": 9, "float16": 19, "bfloat16": 14}

# An attribute's type in op_info -> its field and its `type` in an AttributeProto, and its field in an AttrValue.
_ONNX_ATTRIBUTES = {"float": (2, 1), "int": (3, 2), "bool": (3, 2), "str": (4, 3), "listInt": (8, 7)}
_TENSORFLOW_ATTRIBUTES = {"str": 2, "int": 3, "float": 4, "bool": 5}


def model_cases(cases: Sequence[ChipCase]) -> list[ChipCase]:
    """For each operator a case that both frameworks can express, in float16 and with all its inputs if there is one."""
    usable = filter(_is_expressible, cases)
    ranked = sorted(usable, key=lambda case: (case.dtype == "float16", len(case.given_inputs())))
    best = {case.operator.name: case for case in ranked}
    return [best[name] for name in sorted(best)]


def onnx_model(cases: Sequence[ChipCase]) -> bytes:
    graph = _field(2, "tbe_ops_check")
    for case in cases:
        inputs, outputs = _tensors(case)
        node = _field(1, list(inputs)) + _field(2, list(outputs))
        node += _field(3, case.operator.name) + _field(4, case.operator.declaration.op_type)
        for attribute in case.operator.declaration.attributes:
            number, kind = _ONNX_ATTRIBUTES[attribute.type]
            value = _field(number, _value(case, attribute.name, attribute.type))
            node += _field(5, _field(1, attribute.name) + value + _field(20, kind))
        graph += _field(1, node)
        for number, tensors in ((11, inputs), (12, outputs)):
            graph += _field(number, [_value_info(name, tensor) for name, tensor in tensors.items()])
    return _field(1, 7) + _field(7, graph) + _field(8, _field(1, "") + _field(2, _OPSET))


def graph_def(cases: Sequence[ChipCase]) -> bytes:
    nodes = []
    for case in cases:
        declaration, (inputs, outputs) = case.operator.declaration, _tensors(case)
        types = {name: _field(6, _TENSORFLOW_DTYPES[tensor["dtype"]]) for name, tensor in (inputs | outputs).items()}
        for name, tensor in inputs.items():
            shape = _field(7, _field(2, [_field(1, size) for size in tensor["shape"]]))
            nodes.append(_node_def(name, "Placeholder", [], {"dtype": types[name], "shape": shape}))
        attributes = {
            f"T_{tensor.name}": types[_name(case, tensor.name)] for tensor in declaration.tensors if not tensor.optional
        }
        if optional := [_name(case, tensor.name) for tensor in declaration.inputs if tensor.optional]:
            attributes["T_optional"] = _field(1, b"".join(types.get(name, b"") for name in optional))
        for attribute in declaration.attributes:
            value = _value(case, attribute.name, attribute.type)
            if attribute.type == "listInt":
                attributes[attribute.name] = _field(1, _field(3, value))
            else:
                attributes[attribute.name] = _field(_TENSORFLOW_ATTRIBUTES[attribute.type], value)
        nodes.append(_node_def(case.operator.name, declaration.op_type, list(inputs), attributes))
    return _field(1, nodes)


def _is_expressible(case: ChipCase) -> bool:
    """A framework has no blocked formats, and TensorFlow can leave out only the last inputs."""
    leading = [tensor.name for tensor in case.operator.declaration.inputs[: len(case.given_inputs())]]
    is_plain = all(tensor["format"] == "ND" for tensor in case.actual if tensor)
    return is_plain and list(case.given_inputs()) == leading


def _name(case: ChipCase, tensor: str) -> str:
    return f"{case.operator.name}_{tensor}"


def _tensors(case: ChipCase) -> tuple[dict[str, Descriptor], dict[str, Descriptor]]:
    declaration = case.operator.declaration
    outputs = zip(declaration.outputs, case.actual[len(declaration.inputs) :], strict=True)
    return (
        {_name(case, name): given for name, given in case.given_inputs().items()},
        {_name(case, tensor.name): given for tensor, given in outputs if given},
    )


def _value(case: ChipCase, name: str, kind: str) -> Any:
    value: Any = case.binding.attributes[name]
    return float(value) if kind == "float" else value


def _value_info(name: str, tensor: Descriptor) -> bytes:
    shape = _field(2, _field(1, [_field(1, size) for size in tensor["shape"]]))
    return _field(1, name) + _field(2, _field(1, _field(1, _ONNX_DTYPES[tensor["dtype"]]) + shape))


def _node_def(name: str, op_type: str, inputs: list[str], attributes: dict[str, bytes]) -> bytes:
    entries = [_field(1, key) + _field(2, value) for key, value in attributes.items()]
    return _field(1, name) + _field(2, op_type) + _field(3, inputs) + _field(5, entries)


def _field(number: int, value: Any) -> bytes:
    """In protobuf's encoding. A list is a repeated field, and bytes are a nested message."""
    if isinstance(value, list | tuple):
        return b"".join(_field(number, item) for item in value)
    if isinstance(value, float):
        return _varint(number << 3 | 5) + struct.pack("<f", value)
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value % 2**64)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
