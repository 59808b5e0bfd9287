"""`torch.ops.tbe_ops.<type>`: one operator for each declaration, with its inputs and attributes in that order."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tbe_ops.core.binding import Layout
from tbe_ops.core.declarations import UNKNOWN, Declaration, attributes_from_node, options_from_attributes
from tbe_ops.core.errors import ArgumentError, DtypeError, in_call_of
from tbe_ops.operators.registry import Operator, framework_operators
from tbe_ops.torch import gradients, onnx_export
from tbe_ops.torch.serving import check_devices
from tbe_ops.torch.tensors import dtype_name, to_array, to_tensor
from tbe_ops.torch.threads import on_torch_threads

NAMESPACE = "tbe_ops"
_ATTRIBUTE_TYPES = {"listInt": "int[]", "int": "int", "float": "float", "bool": "bool", "str": "str"}
_CONVERSION = "{tensor}.to(torch.{dtype})"

Tensors = Sequence[torch.Tensor | None]


def _signature(declaration: Declaration) -> str:
    arguments = [f"Tensor{'?' * tensor.optional} {tensor.name}" for tensor in declaration.inputs]
    arguments += [f"{_ATTRIBUTE_TYPES[attribute.type]} {attribute.name}" for attribute in declaration.attributes]
    return f"({', '.join(arguments)}) -> ({', '.join(f'Tensor {tensor.name}' for tensor in declaration.outputs)})"


def _named(declaration: Declaration, values: Sequence[Any]) -> dict[str, Any]:
    return {attribute.name: value for attribute, value in zip(declaration.attributes, values, strict=True)}


def _options(operator: Operator, values: Sequence[Any]) -> dict[str, Any]:
    try:
        return options_from_attributes(operator.declaration, _named(operator.declaration, values))
    except ArgumentError as error:
        raise in_call_of(operator.name, error, _CONVERSION) from None


def _kernel(operator: Operator) -> Callable[..., Any]:
    names = [tensor.name for tensor in operator.declaration.inputs]
    options = functools.lru_cache(256)(functools.partial(_options, operator))

    def run(*arguments: Any) -> Any:
        given = {name: tensor for name, tensor in zip(names, arguments, strict=False) if tensor is not None}
        check_devices(operator.name, given)
        arrays = {name: to_array(tensor) for name, tensor in given.items()}
        values = tuple([tuple(value) if type(value) is list else value for value in arguments[len(names) :]])
        try:
            results = on_torch_threads(operator.function, arrays | options(values))
        except DtypeError as error:
            raise DtypeError(error.cause, error.tensor, error.fitting, _CONVERSION) from None
        return tuple(map(to_tensor, results)) if type(results) is tuple else to_tensor(results)

    return run


def _infer(operator: Operator, *arguments: Any) -> Any:
    """Results with no data, for tracing and for the meta device.

    The checks see the sizes of the traced example, so that no dynamic size becomes fixed.
    """
    declaration = operator.declaration
    inputs: Tensors = arguments[: len(declaration.inputs)]
    given = {each.name: tensor for each, tensor in zip(declaration.inputs, inputs, strict=True) if tensor is not None}
    check_devices(operator.name, given)
    layouts = [None if tensor is None else _example_layout(tensor) for tensor in inputs]
    try:
        attributes = attributes_from_node(declaration, _named(declaration, arguments[len(inputs) :]))
        outputs, sizes = operator.infer(layouts, attributes)
    except ArgumentError as error:
        raise in_call_of(operator.name, error, _CONVERSION) from None
    shapes = [None if tensor is None else tensor.shape for tensor in inputs]
    results = tuple(
        arguments[0].new_empty(sizes.symbolic_shape(each.name, shapes), dtype=getattr(torch, layout.dtype))
        for each, layout in zip(declaration.outputs, outputs, strict=True)
    )
    return results if len(results) > 1 else results[0]


def _example(value: Any) -> Any:
    """A size that depends on data has no example."""
    if not isinstance(value, torch.SymInt):
        return value
    return UNKNOWN if value.node.hint is None else value.node.hint


def _example_layout(tensor: torch.Tensor) -> Layout:
    return Layout(dtype_name(tensor.dtype), tuple(map(_example, tensor.shape)))


def _register(operator: Operator) -> Callable[..., Any]:
    """Returns what the public function calls: the operator, or while exporting to ONNX its node."""
    declaration, name = operator.declaration, f"{NAMESPACE}::{operator.declaration.op_type}"
    torch.library.define(name, _signature(declaration), tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(name, "default", _kernel(operator))  # for every device, so that the refusal is ours
    torch.library.register_fake(name, functools.partial(_infer, operator))
    gradients.register(name, operator)
    onnx_export.register_for_torchscript(name, operator)
    overload = getattr(getattr(torch.ops, NAMESPACE), declaration.op_type).default

    def call(*arguments: Any) -> Any:
        results = overload(*arguments)
        if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
            return onnx_export.node(declaration, arguments, results)
        return results

    return call


CALLS = {name: _register(operator) for name, operator in framework_operators().items()}
