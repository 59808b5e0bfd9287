"""Whether a node that a rewrite wants to emit is one that our operator takes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from tbe_ops.backends.sim.binaries import chip_form, chip_refusal, describe
from tbe_ops.core.binding import Layout
from tbe_ops.core.chips import find_chip
from tbe_ops.core.declarations import Declaration, attributes_from_node, declarations
from tbe_ops.core.errors import ArgumentError
from tbe_ops.operators.registry import operator_of
from tbe_ops.patterns import TensorType


def refusal(
    op_type: str, inputs: Sequence[TensorType | None], attributes: Mapping[str, Any], soc: str | None = None
) -> str | None:
    """Why the declaration does not allow the node or, given `soc`, that chip does not run it. None if it is fine.

    Inputs and attributes have their declared order and names. Absent ones may be left out. An unknown size may equal
    any other, so make sure yourself that those agree.
    """
    declaration = operator_of(op_type).declaration
    for each, operand in zip(declaration.inputs, inputs, strict=False):
        if operand and operand.shape is None:
            return f"the rank of {each.name} is unknown"
    try:
        checked = tuple(attributes_from_node(declaration, attributes).items())
        return _refusal(op_type, _layouts(declaration, inputs), checked, soc and find_chip(soc).name)
    except ArgumentError as error:
        return str(error)


def form_on_chip(
    op_type: str, inputs: Sequence[TensorType | None], attributes: Mapping[str, Any], soc: str | None
) -> tuple[str, Mapping[str, Any]]:
    """The type that a node is to have for ATC on `soc`, and the attributes to add. Its inputs stay as they are."""
    declaration = operator_of(op_type).declaration
    if not soc or any(each and each.shape is None for each in inputs):
        return op_type, {}
    try:
        checked = tuple(attributes_from_node(declaration, attributes).items())
        form = _form(op_type, _layouts(declaration, inputs), checked, find_chip(soc).name)
    except ArgumentError:  # in a model that came with our nodes, and has dtypes that ATC will have to change
        return op_type, {}
    return form.op_type, form.form_of.get(declaration.name, {})


def reported_type(op_type: str, attributes: Mapping[str, Any]) -> str:
    """Reports name the operator that a chip's form stands for."""
    form = operator_of(op_type).declaration
    values = {each.name: attributes.get(each.name, each.default) for each in form.attributes}
    served = (name for name, fixed in form.form_of.items() if all(values[key] == fixed[key] for key in fixed))
    return next((declarations()[name].op_type for name in served), op_type)


def compiled_axes(op_type: str, inputs: Sequence[TensorType], attributes: Mapping[str, Any]) -> dict[int, list[int]]:
    """By input, the axes whose sizes must be known when the kernel is built. They are counted from the end."""
    operator = operator_of(op_type)
    declaration = operator.declaration
    sizes = operator.infer(_layouts(declaration, inputs), attributes_from_node(declaration, attributes)).sizes
    needed = sizes.fixed_on_chip
    given = declaration.inputs[: len(inputs)]
    axes = {}
    for place, each in enumerate(given):
        own = sizes.symbols[each.name]
        is_twin = any(each.forms[0].source == other.name for other in given)
        if place and not is_twin and needed.issuperset(own):  # a weight tells them all
            return {place: list(range(-len(own), 0))}
        # The axes that an attribute names are read from one input, not from those shaped like it.
        wanted = declaration.known_on_chip if is_twin else needed
        axes[place] = [axis for axis, symbol in enumerate(own, -len(own)) if symbol in wanted]
    return axes


def inferred_shape(op_type: str, inputs: Sequence[TensorType | None], attributes: Mapping[str, Any]) -> tuple[int, ...]:
    """Of the first input, with the open sizes that the other inputs tell."""
    operator = operator_of(op_type)
    declaration = operator.declaration
    sizes = operator.infer(_layouts(declaration, inputs), attributes_from_node(declaration, attributes)).sizes
    return tuple(sizes.values[symbol] for symbol in sizes.symbols[declaration.inputs[0].name])


def _layouts(declaration: Declaration, inputs: Sequence[TensorType | None]) -> tuple[Layout | None, ...]:
    padded = [*inputs, *[None] * len(declaration.inputs)][: len(declaration.inputs)]
    return tuple(each and Layout(each.dtype, tuple(each.shape or ())) for each in padded)


@functools.lru_cache(256)  # every layer of a model asks the same
def _refusal(
    op_type: str, inputs: tuple[Layout | None, ...], attributes: tuple[tuple[str, Any], ...], soc: str | None
) -> str | None:
    arguments = _cann_arguments(op_type, inputs, attributes)
    return chip_refusal(operator_of(op_type).declaration, arguments, find_chip(soc)) if soc else None


@functools.lru_cache(256)
def _form(
    op_type: str, inputs: tuple[Layout | None, ...], attributes: tuple[tuple[str, Any], ...], soc: str
) -> Declaration:
    return chip_form(operator_of(op_type).declaration, _cann_arguments(op_type, inputs, attributes), find_chip(soc))[0]


def _cann_arguments(
    op_type: str, inputs: tuple[Layout | None, ...], attributes: tuple[tuple[str, Any], ...]
) -> list[Any]:
    outputs, _ = operator_of(op_type).infer(inputs, dict(attributes))
    return [*(layout and describe(layout) for layout in (*inputs, *outputs)), *(value for _, value in attributes)]
