"""Our nodes in ONNX models, from either of PyTorch's exporters.

They are in the default domain, because ATC refuses a model that imports a second one.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.onnx import symbolic_helper

from tbe_ops.core.op_schema import OpSchema

_FIRST_OPSET = 11  # of those for which the vendor package has parsers
# For each type of attribute: how the TorchScript exporter is to read it, and the suffix with which it writes it.
_CODES = {"listInt": ("is", "i"), "int": ("i", "i"), "bool": ("i", "i"), "float": ("f", "f"), "str": ("s", "s")}


def node(schema: OpSchema, arguments: Sequence[Any], like: Any) -> Any:
    """For the default exporter. `like` is the operator's traced result, which is then dropped as unused."""
    count = len(schema.inputs)
    attributes = {
        attribute.name: int(value) if attribute.type == "bool" else value
        for attribute, value in zip(schema.attributes, arguments[count:], strict=True)
    }
    results = like if isinstance(like, tuple) else (like,)
    outputs = torch.onnx.ops.symbolic_multi_out(
        schema.op_type,
        [tensor for tensor in arguments[:count] if tensor is not None],
        attributes,
        dtypes=[result.dtype for result in results],
        shapes=[result.shape for result in results],
    )
    return tuple(outputs) if isinstance(like, tuple) else outputs[0]


def register_for_torchscript(name: str, schema: OpSchema) -> None:
    """For `torch.onnx.export(dynamo=False)`, which alone writes opsets below 18."""
    count = len(schema.inputs)

    def symbolic(graph: Any, *arguments: Any) -> Any:
        inputs = [value for value in arguments[:count] if not value.node().mustBeNone()]
        attributes = {
            f"{attribute.name}_{_CODES[attribute.type][1]}": symbolic_helper._parse_arg(
                value, _CODES[attribute.type][0]
            )
            for attribute, value in zip(schema.attributes, arguments[count:], strict=True)
        }
        outputs = graph.op(schema.op_type, *inputs, outputs=len(schema.outputs), **attributes)
        # ONNX cannot infer our types, and the exporter needs them for the nodes that follow.
        for output, traced in zip(
            outputs if len(schema.outputs) > 1 else [outputs], graph.original_node.outputs(), strict=True
        ):
            output.setType(traced.type().with_sizes(_known_sizes(inputs[0], traced)))
        return outputs

    torch.onnx.register_custom_op_symbolic(name, symbolic, _FIRST_OPSET)


def _known_sizes(x: Any, traced: Any) -> list[int | None]:
    """The traced sizes are the example's. Only those that are fixed in x stay, and the last, which a chip must know."""
    *leading, last = traced.type().sizes()
    known = x.type().varyingSizes()
    return [*(known[:-1] if known else [None] * len(leading)), last]
