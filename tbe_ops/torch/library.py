"""`torch.ops.tbe_ops.<type>`: one operator for each declaration, with its inputs and attributes in that order."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tbe_ops.core.binding import Layout
from tbe_ops.core.declarations import UNKNOWN, Declaration, attributes_from_node
from tbe_ops.core.errors import TORCH_CONVERSION, ArgumentError, in_call_of
from tbe_ops.operators.registry import Operator, framework_operators
from tbe_ops.torch import batching, cpu, eager, npu, onnx_export
from tbe_ops.torch.arrays import CALLS
from tbe_ops.torch.gradients import Derivatives
from tbe_ops.torch.serving import check_devices, serves
from tbe_ops.torch.tensors import Inputs, dtype_name, named_values, split_arguments

NAMESPACE = "tbe_ops"
_ATTRIBUTE_TYPES = {"listInt": "int[]", "int": "int", "float": "float", "bool": "bool", "str": "str"}
_LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")


def _signature(declaration: Declaration) -> str:
    arguments = [f"Tensor{'?' * tensor.optional} {tensor.name}" for tensor in declaration.inputs]
    arguments += [f"{_ATTRIBUTE_TYPES[attribute.type]} {attribute.name}" for attribute in declaration.attributes]
    return f"({', '.join(arguments)}) -> ({', '.join(f'Tensor {tensor.name}' for tensor in declaration.outputs)})"


def _check_devices(operator: Operator, inputs: Inputs) -> None:
    named = zip(operator.declaration.inputs, inputs, strict=True)
    check_devices(operator.name, {each.name: tensor for each, tensor in named if tensor is not None})


def _kernel(operator: Operator, kernels: cpu.Kernels, *arguments: Any) -> Any:
    inputs, values = split_arguments(operator.declaration, arguments)
    if not all(tensor is None or tensor.is_cpu for tensor in inputs):
        _check_devices(operator, inputs)
        if (device := arguments[0].device).type == "npu":
            return npu.launch(operator.declaration, inputs, values, device)
    return kernels.run(inputs, values)


def _infer(operator: Operator, *arguments: Any) -> Any:
    """Results with no data, for tracing and for the meta device.

    The checks see the sizes of the traced example, so that no dynamic size becomes fixed.
    """
    declaration = operator.declaration
    inputs, values = split_arguments(declaration, arguments)
    _check_devices(operator, inputs)
    layouts = [None if tensor is None else _example_layout(tensor) for tensor in inputs]
    try:
        attributes = attributes_from_node(declaration, named_values(declaration, values))
        outputs, sizes = operator.infer(layouts, attributes)
    except ArgumentError as error:
        raise in_call_of(operator.name, error, TORCH_CONVERSION) from None
    npu.prepare_graph(declaration, inputs, sizes, arguments[0].device)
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
    """Returns what the functions and the derivatives call, with the attributes' values and then the inputs."""
    declaration, name = operator.declaration, f"{NAMESPACE}::{operator.declaration.op_type}"
    count, kernels, infer = len(declaration.inputs), cpu.Kernels(operator), functools.partial(_infer, operator)
    torch.library.define(name, _signature(declaration), tags=[torch.Tag.pt2_compliant_tag])
    overload = getattr(getattr(torch.ops, NAMESPACE), declaration.op_type).default
    derivatives = Derivatives(operator, overload)
    torch.library.impl(name, "default", functools.partial(_kernel, operator, kernels))  # so that a refusal is ours
    torch.library.register_fake(name, infer)
    _LIBRARY.impl(declaration.op_type, derivatives.kernel, "Autograd", with_keyset=True)
    onnx_export.register_for_torchscript(name, operator)

    def call_or_export(*arguments: Any) -> Any:
        results = overload(*arguments)
        if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
            return onnx_export.node(declaration, arguments, results)
        return results

    def call_or_compose(*arguments: Any) -> Any:
        """A chip may have an operator and lack its backward operator. None has a kernel for a sum over no rows."""
        runs = serves(operator.name, *arguments[:count]) and (arguments[0].is_cpu or arguments[0].numel() != 0)
        return (overload if runs else derivatives.composed)(*arguments)

    if not declaration.is_backward:
        torch.library.register_vmap(name, batching.rule(operator, overload, infer))
        return eager.shortcut(call_or_export, kernels, derivatives.record)
    _LIBRARY.impl(declaration.op_type, derivatives.composed, "FuncTorchBatched")
    return eager.shortcut(call_or_compose, kernels, lambda _, values, *inputs: overload(*inputs, *values))


CALLS.update({name: _register(operator) for name, operator in framework_operators().items()})
