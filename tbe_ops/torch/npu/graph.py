"""Graph mode: torchair's converter for each operator, from a traced call to one node of CANN's graph engine."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from tbe_ops.core.binding import Layout
from tbe_ops.core.declarations import UNKNOWN, Declaration, Sizes, packaged_declarations
from tbe_ops.core.errors import ArgumentError, DtypeError
from tbe_ops.torch.npu import chip
from tbe_ops.torch.tensors import Inputs, dtype_name, split_arguments

_ATTRIBUTE_KINDS = {tuple: "ListInt", int: "Int", float: "Float", bool: "Bool", str: "Str"}


def fix_sizes(declaration: Declaration, inputs: Inputs, sizes: Sizes) -> None:
    """A graph must be traced for those sizes that a kernel is built for, even with `dynamic=True`."""
    for each, tensor in zip(declaration.inputs, inputs, strict=True):
        if tensor is not None:
            for symbol, size in zip(sizes.symbols[each.name], tensor.shape, strict=True):
                if symbol in sizes.fixed_on_chip:
                    int(size)  # which adds the guard


@functools.cache
def register_converter(declaration: Declaration) -> None:
    import torchair
    from torchair._ge_concrete_graph import ge_apis

    overload = getattr(torch.ops.tbe_ops, declaration.op_type).default
    torchair.register_fx_node_ge_converter(overload)(lambda *arguments: _convert(declaration, arguments))
    # For a type that is not named here, torchair makes a shape rule by calling the operator, and in a backward graph
    # it does so on real, uninitialised tensors. The vendor package has our rules.
    for each in packaged_declarations().values():
        vars(ge_apis).setdefault(each.op_type, None)


def _convert(declaration: Declaration, arguments: Sequence[Any]) -> Any:
    """The tensors are torchair's, and each has the traced one as its `meta`."""
    from torchair import ge

    inputs, values = split_arguments(declaration, arguments)
    try:
        node = chip.node(declaration, [None if tensor is None else _layout(tensor.meta) for tensor in inputs], values)
    except DtypeError as error:  # torchair raises an error anew, from its type and its text
        raise ArgumentError(str(error)) from None
    given = {each.name: tensor for each, tensor in zip(declaration.inputs, inputs, strict=True)}
    return ge.custom_op(
        node.declaration.op_type,
        inputs={each.name: given.get(each.name) for each in node.declaration.inputs},
        attrs={name: getattr(ge.attr, _ATTRIBUTE_KINDS[type(value)])(value) for name, value in node.attributes.items()},
        outputs=[each.name for each in declaration.outputs],
    )


def _layout(tensor: torch.Tensor) -> Layout:
    """A symbolic size that has become fixed prints as its number. That is how torchair tells them apart."""
    shape = (int(str(size)) if str(size).isdecimal() else UNKNOWN for size in tensor.shape)
    return Layout(dtype_name(tensor.dtype), tuple(shape))
