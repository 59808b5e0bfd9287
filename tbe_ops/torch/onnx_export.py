"""Our nodes in ONNX models, from either of PyTorch's exporters.

They are in the default domain, because ATC refuses a model that imports a second one.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.onnx import symbolic_helper

from tbe_ops.core.binding import Layout
from tbe_ops.core.declarations import UNKNOWN, Declaration, attributes_from_node
from tbe_ops.operators.registry import Operator
from tbe_ops.torch.tensors import dtype_name

_FIRST_OPSET = 11  # of those for which the vendor package has parsers
# For each type of attribute: how the TorchScript exporter is to read it, and the suffix with which it writes it.
_CODES = {"listInt": ("is", "i"), "int": ("i", "i"), "bool": ("i", "i"), "float": ("f", "f"), "str": ("s", "s")}


def node(declaration: Declaration, arguments: Sequence[Any], like: Any) -> Any:
    """For the default exporter. `like` is the operator's traced result, which is then dropped as unused."""
    count = len(declaration.inputs)
    attributes = {
        attribute.name: int(value) if attribute.type == "bool" else value
        for attribute, value in zip(declaration.attributes, arguments[count:], strict=True)
    }
    results = like if isinstance(like, tuple) else (like,)
    outputs = torch.onnx.ops.symbolic_multi_out(
        declaration.op_type,
        _up_to_last_given(arguments[:count], [tensor is not None for tensor in arguments[:count]]),
        attributes,
        dtypes=[result.dtype for result in results],
        shapes=[result.shape for result in results],
    )
    return tuple(outputs) if isinstance(like, tuple) else outputs[0]


def register_for_torchscript(name: str, operator: Operator) -> None:
    """For `torch.onnx.export(dynamo=False)`, which alone writes opsets below 18."""
    declaration, count = operator.declaration, len(operator.declaration.inputs)

    def symbolic(graph: Any, *arguments: Any) -> Any:
        inputs, traced = arguments[:count], graph.original_node
        values = {
            each: symbolic_helper._parse_arg(value, _CODES[each.type][0])
            for each, value in zip(declaration.attributes, arguments[count:], strict=True)
        }
        outputs = graph.op(
            declaration.op_type,
            *_up_to_last_given(inputs, [not value.node().mustBeNone() for value in inputs]),
            outputs=len(declaration.outputs),
            **{f"{each.name}_{_CODES[each.type][1]}": value for each, value in values.items()},
        )
        # ONNX cannot infer our types, and the exporter needs them for the nodes that follow.
        # The traced sizes are the example's. Those stay that are fixed in the inputs, or that a chip must know.
        attributes = attributes_from_node(declaration, {each.name: value for each, value in values.items()})
        _, sizes = operator.infer([_layout(value) for value in traced.inputs()][:count], attributes)
        results = outputs if len(declaration.outputs) > 1 else [outputs]
        for output, example, each in zip(results, traced.outputs(), declaration.outputs, strict=True):
            origins = [
                None if symbol in sizes.fixed_on_chip else sizes.origin(symbol) for symbol in sizes.symbols[each.name]
            ]
            pairs = zip(origins, example.type().sizes(), strict=True)
            known = [_fixed_size(inputs[origin[0]], origin[1]) if origin else size for origin, size in pairs]
            output.setType(example.type().with_sizes(known))
        return outputs

    torch.onnx.register_custom_op_symbolic(name, symbolic, _FIRST_OPSET)


def _up_to_last_given(inputs: Sequence[Any], are_given: Sequence[bool]) -> Sequence[Any]:
    """An absent input before that keeps its place, under an empty name."""
    return inputs[: max(place for place, is_given in enumerate(are_given) if is_given) + 1]


def _layout(value: Any) -> Layout | None:
    kind = value.type()
    if not isinstance(kind, torch.TensorType):
        return None
    return Layout(dtype_name(kind.dtype()), tuple(UNKNOWN if size is None else size for size in kind.varyingSizes()))


def _fixed_size(value: Any, axis: int) -> int | None:
    sizes = value.type().varyingSizes()
    return sizes[axis] if sizes else None
