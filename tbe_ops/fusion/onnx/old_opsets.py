"""Raising a model to the oldest opset that is searched, through ONNX's version converter."""

from typing import Any

import onnx.version_converter
from onnx import helper, numpy_helper

from tbe_ops.fusion.onnx.storage import OPSETS, graphs_in

_IR_VERSION = 6  # that of opset 11
_FIRST_RESIZE = 10  # before it there was only Upsample
_ASIDE = "tbe_ops.unknown"


def upgraded(model: Any, opset: int) -> Any:
    """Raises the converter's errors."""
    # The converter refuses operators that ONNX Runtime has added to the standard domain, and skips other domains.
    for node in _nodes(model):
        if node.domain in ("", "ai.onnx") and not onnx.defs.has(node.op_type, opset):
            node.domain = _ASIDE
    model.opset_import.append(helper.make_opsetid(_ASIDE, 1))
    model.ir_version = max(model.ir_version, _IR_VERSION)
    converted = onnx.version_converter.convert_version(model, OPSETS[0])
    for node in _nodes(converted):
        if node.domain == _ASIDE:
            node.domain = ""
    for graph in list(graphs_in(converted)):
        _keep_old_sampling(graph, may_shrink=opset == _FIRST_RESIZE)
    (place,) = (place for place, imported in enumerate(converted.opset_import) if imported.domain == _ASIDE)
    del converted.opset_import[place]
    return converted


def _nodes(model: Any) -> list[Any]:
    return [node for graph in graphs_in(model) for node in graph.node]


def _keep_old_sampling(graph: Any, *, may_shrink: bool) -> None:
    """Opset 11 changed where Resize samples, and the converter leaves the new defaults.

    The nearest sample was the one below when enlarging, and the one above when shrinking. That now takes two nodes.
    """
    stored = {tensor.name: tensor for tensor in getattr(graph, "initializer", ())}
    stored |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    for place, node in reversed(list(enumerate(graph.node))):
        if (node.domain, node.op_type) != ("", "Resize"):
            continue
        mode = next((attribute.s for attribute in node.attribute if attribute.name == "mode"), b"nearest")
        del node.attribute[:]
        sampling = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
        node.attribute.extend(helper.make_attribute(*each) for each in (sampling | {"nearest_mode": "floor"}).items())
        x, roi, scales = node.input
        is_stored = scales in stored and not stored[scales].external_data
        if may_shrink and mode == b"nearest" and not (is_stored and numpy_helper.to_array(stored[scales]).min() >= 1):
            one, down, up, shrunk = (f"{node.output[0]}/{name}" for name in ("one", "down", "up", "shrunk"))
            node.input[:] = [shrunk, roi, up]
            for added in (
                helper.make_node("Resize", [x, roi, down], [shrunk], nearest_mode="ceil", **sampling),
                helper.make_node("Min", [scales, one], [down]),
                helper.make_node("Max", [scales, one], [up]),
                helper.make_node("Constant", [], [one], value=helper.make_tensor(one, onnx.TensorProto.FLOAT, [], [1])),
            ):
                graph.node.insert(place, added)
