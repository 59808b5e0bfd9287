"""Raising a model to the oldest opset that is searched, through ONNX's version converter."""

from typing import Any

import onnx.version_converter
from onnx import helper

from tbe_ops.fusion.onnx.storage import OPSETS, graphs_in

_IR_VERSION = 6  # that of opset 11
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
        elif (node.domain, node.op_type) == ("", "Resize"):
            _keep_old_sampling(node)
    (place,) = (place for place, imported in enumerate(converted.opset_import) if imported.domain == _ASIDE)
    del converted.opset_import[place]
    return converted


def _nodes(model: Any) -> list[Any]:
    return [node for graph in graphs_in(model) for node in graph.node]


def _keep_old_sampling(resize: Any) -> None:
    """Opset 11 changed where Resize samples, and the converter leaves the new default."""
    stated = {attribute.name for attribute in resize.attribute}
    for name, value in (("coordinate_transformation_mode", "asymmetric"), ("nearest_mode", "floor")):
        if name not in stated:
            resize.attribute.append(helper.make_attribute(name, value))
