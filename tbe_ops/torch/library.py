"""`torch.ops.tbe_ops.<type>`: one operator for each file of op_info, with its inputs and attributes in that order."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tbe_ops.core.binding import Layout
from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.op_schema import OpSchema
from tbe_ops.operators.registry import Operator, operators
from tbe_ops.torch import gradients, onnx_export
from tbe_ops.torch.tensors import device_error, dtype_name, to_array, to_tensor
from tbe_ops.torch.threads import on_torch_threads

NAMESPACE = "tbe_ops"
_ATTRIBUTE_TYPES = {"listInt": "int[]", "int": "int", "float": "float", "bool": "bool", "str": "str"}

Tensors = Sequence[torch.Tensor | None]


def _signature(schema: OpSchema) -> str:
    arguments = [f"Tensor{'?' * tensor.optional} {tensor.name}" for tensor in schema.inputs]
    arguments += [f"{_ATTRIBUTE_TYPES[attribute.type]} {attribute.name}" for attribute in schema.attributes]
    return f"({', '.join(arguments)}) -> ({', '.join(f'Tensor {tensor.name}' for tensor in schema.outputs)})"


def _options(operator: Operator, values: Sequence[Any]) -> dict[str, Any]:
    names = (attribute.name for attribute in operator.schema.attributes)
    return operator.options(dict(zip(names, values, strict=True)))


def _kernel(operator: Operator) -> Callable[..., Any]:
    names = [tensor.name for tensor in operator.schema.inputs]
    options = functools.lru_cache(256)(functools.partial(_options, operator))

    def run(*arguments: Any) -> Any:
        arrays = {}
        for name, tensor in zip(names, arguments, strict=False):
            if tensor is not None:
                if not tensor.is_cpu:
                    raise device_error(operator.name, name, tensor)
                arrays[name] = to_array(tensor)
        values = tuple([tuple(value) if type(value) is list else value for value in arguments[len(names) :]])
        results = on_torch_threads(operator.function, arrays | options(values))
        return tuple(map(to_tensor, results)) if type(results) is tuple else to_tensor(results)

    return run


def _infer(operator: Operator, *arguments: Any) -> Any:
    """Results with no data, for tracing and for the meta device."""
    count = len(operator.schema.inputs)
    inputs, options = arguments[:count], _options(operator, arguments[count:])
    _check(operator, inputs, options)
    x = inputs[0]
    shape = list(x.shape)
    if operator.name == "gelu_matmul":
        shape[-1] = inputs[1].shape[0 if options.get("transpose_w") else 1]
    dtype = getattr(torch, options["out_dtype"]) if "out_dtype" in options else x.dtype
    results = tuple(x.new_empty(shape, dtype=dtype) for _ in operator.schema.outputs)
    return results if len(results) > 1 else results[0]


def _check(operator: Operator, inputs: Tensors, options: dict[str, Any]) -> None:
    """The kernel's own checks, on the sizes of the traced example, so that no dynamic size becomes fixed."""
    given = {spec.name: t for spec, t in zip(operator.schema.inputs, inputs, strict=True) if t is not None}
    if not all(tensor.is_meta for tensor in given.values()):
        for name, tensor in given.items():
            if not tensor.is_cpu:
                raise device_error(operator.name, name, tensor)
    layouts = [None if tensor is None else _example_layout(tensor) for tensor in inputs]
    if any(layout and None in layout.shape for layout in layouts):  # a size that depends on data has no example
        return
    try:
        operator.bind(layouts, options)
    except ArgumentError as error:
        raise ArgumentError(f"{operator.name}: {error}") from None


def _example_layout(tensor: torch.Tensor) -> Layout:
    sizes = tuple(size.node.hint if isinstance(size, torch.SymInt) else size for size in tensor.shape)
    return Layout(dtype_name(tensor.dtype), sizes)


def _register(operator: Operator) -> Callable[..., Any]:
    """Returns what the public function calls: the operator, or while exporting to ONNX its node."""
    schema, name = operator.schema, f"{NAMESPACE}::{operator.schema.op_type}"
    torch.library.define(name, _signature(schema), tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(name, "default", _kernel(operator))  # for every device, so that the refusal is ours
    torch.library.register_fake(name, functools.partial(_infer, operator))
    gradients.register(name, operator)
    onnx_export.register_for_torchscript(name, schema)
    overload = getattr(getattr(torch.ops, NAMESPACE), schema.op_type).default

    def call(*arguments: Any) -> Any:
        results = overload(*arguments)
        if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
            return onnx_export.node(schema, arguments, results)
        return results

    return call


CALLS = {name: _register(operator) for name, operator in operators().items()}
