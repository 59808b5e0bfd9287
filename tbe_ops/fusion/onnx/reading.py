"""From an ONNX file to a model that can be searched."""

import itertools
from pathlib import Path
from typing import Any

import onnx
from onnxscript import ir

from tbe_ops.core.errors import ArgumentError
from tbe_ops.fusion.onnx import shapes, storage
from tbe_ops.fusion.onnx.old_opsets import upgraded
from tbe_ops.fusion.onnx.storage import OPSETS
from tbe_ops.patterns.onnx.values import producer

_CONVERSION_ERRORS = (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError)
_OVERRIDING_IR = 4  # before it, every initializer had to be listed as an input, and none could be fed


def read(path: Path) -> ir.Model:
    """With the shapes and constants that can be worked out."""
    model = load(path)
    _nest_concats(model)
    shapes.infer(model)
    return model


def load(path: Path) -> ir.Model:
    """In order, in an opset that is searched, and with its local functions inlined: patterns cross them."""
    proto = storage.parse(path)
    _normalise(proto)
    proto = _in_known_opset(proto, path)
    _align_functions(proto)
    try:
        model = storage.deserialize(proto)
        model.graph.sort()
    except (ir.serde.SerdeError, ValueError) as error:  # two values of one name, or a cycle
        raise storage.damaged(path, error) from None
    if model.functions:
        try:
            ir.passes.common.InlinePass()(model)
        except (ir.passes.PassError, ir.passes.PreconditionError, ValueError) as error:
            cause = error.__cause__ or error
            raise ArgumentError(f"{path}: its local functions cannot be inlined, as ATC needs: {cause}") from None
        model.graph.sort()
    ir.external_data.set_base_dir(model.graph, path.absolute().parent)
    _check_wiring(model, path)
    return model


def _nest_concats(model: ir.Model) -> None:
    """The TorchScript exporter merges nested Concats. a · b − c · d beside e · f + g · h gets its own again."""

    def is_of_products(value: ir.Value | None, op_type: str) -> bool:
        node = producer(value, op_type)
        return node is not None and all(producer(term, "Mul") for term in node.inputs)

    names = set(ir.convenience.create_value_mapping(model.graph))
    for node in [each for each in model.graph.all_nodes() if (each.domain, each.op_type) == ("", "Concat")]:
        parts, name = list(node.inputs), f"{node.outputs[0].name}/pair"
        for place, pair in enumerate(itertools.pairwise(parts) if len(parts) > 2 and name not in names else ()):
            if is_of_products(pair[0], "Sub") and is_of_products(pair[1], "Add"):
                joined = ir.Value(name=name)
                node.prepend(ir.node("Concat", pair, dict(node.attributes), outputs=[joined], name=name))
                parts[place : place + 2] = [joined]
                node.resize_inputs(len(parts))
                for index, part in enumerate(parts):
                    node.replace_input_with(index, part)
                break


def _normalise(proto: Any) -> None:
    """One way to say what ONNX Runtime takes in several."""
    versions = {"" if each.domain == "ai.onnx" else each.domain: each.version for each in proto.opset_import}
    versions.setdefault("", OPSETS[0])  # for a model of ai.onnx.ml alone
    for graph in storage.graphs_in(proto):
        for node in graph.node:
            if node.domain == "ai.onnx":
                node.domain = ""
            if not proto.functions:  # which have imports of their own
                versions.setdefault(node.domain, 1)
        if proto.ir_version < _OVERRIDING_IR and isinstance(graph, onnx.GraphProto):
            stored = {tensor.name for tensor in graph.initializer}
            inputs = [value for value in graph.input if value.name not in stored]
            del graph.input[:]
            graph.input.extend(inputs)
    proto.ir_version = max(proto.ir_version, _OVERRIDING_IR)
    del proto.opset_import[:]
    proto.opset_import.extend(onnx.helper.make_opsetid(*each) for each in versions.items())


def _in_known_opset(proto: Any, path: Path) -> Any:
    opset = _opset(proto)
    advice = f"export it with one from {OPSETS[0]} to {OPSETS[-1]}"
    if opset > OPSETS[-1]:
        raise ArgumentError(f"{path} has opset {opset}; {advice}")
    try:
        return proto if opset in OPSETS else upgraded(proto, opset)
    except _CONVERSION_ERRORS as error:
        cause = str(error).rpartition("failed: ")[2].strip()
        raise ArgumentError(f"{path} has opset {opset}, and ONNX cannot convert it ({cause}); {advice}") from None


def _opset(proto: Any) -> int:
    return next(imported.version for imported in proto.opset_import if imported.domain == "")


def _align_functions(proto: Any) -> None:
    """A function may import another opset in which its operators are the same. The inliner wants one number."""

    def schemas(function: Any, opset: int) -> list[int | None]:
        types = [node.op_type for graph in storage.graphs_in(function) for node in graph.node if not node.domain]
        return [onnx.defs.get_schema(t, opset).since_version if onnx.defs.has(t, opset) else None for t in types]

    for function in proto.functions:
        for imported in function.opset_import:
            if imported.domain == "" and schemas(function, imported.version) == schemas(function, _opset(proto)):
                imported.version = _opset(proto)


def _check_wiring(model: ir.Model, path: Path) -> None:
    nodes, opset = list(model.graph.all_nodes()), model.opset_imports[""]
    for value in (*model.graph.outputs, *(value for node in nodes for value in node.inputs)):
        if value is not None and not (value.producer() or value.is_graph_input() or value.is_initializer()):
            raise storage.damaged(path, f"nothing computes {value.name!r}")
    for node in nodes:
        if node.domain == "" and onnx.defs.has(node.op_type, opset):
            schema = onnx.defs.get_schema(node.op_type, opset)
            if not (schema.min_input <= len(node.inputs) <= schema.max_input and node.outputs):
                counts = f"{len(node.inputs)} inputs and {len(node.outputs)} outputs"
                raise storage.damaged(path, f"a {node.op_type} node has {counts}")
