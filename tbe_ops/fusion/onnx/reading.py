"""From an ONNX file to a model that can be searched."""

from pathlib import Path

from onnxscript import ir

from tbe_ops.core.errors import ArgumentError
from tbe_ops.fusion.onnx import shapes, storage


def read(path: Path) -> ir.Model:
    """With its local functions inlined, since patterns cross them and ATC cannot read them."""
    try:
        model = storage.load(path)
        if model.functions:
            ir.passes.common.InlinePass()(model)
        model.graph.sort()
        shapes.infer(model)
    except (ArgumentError, MemoryError):
        raise
    except Exception as error:  # protobuf, onnx and its IR each have their own
        raise ArgumentError(f"{path} is damaged or is not an ONNX model: {error.__cause__ or error}") from None
    return model
