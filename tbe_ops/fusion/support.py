"""Whether a node that a rewrite wants to emit is one that our operator takes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from tbe_ops.backends.sim.binaries import chip_refusal, describe
from tbe_ops.core.binding import Layout
from tbe_ops.core.chips import find_chip
from tbe_ops.core.declarations import Declaration, attributes_from_node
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


def _layouts(declaration: Declaration, inputs: Sequence[TensorType | None]) -> tuple[Layout | None, ...]:
    padded = [*inputs, *[None] * len(declaration.inputs)][: len(declaration.inputs)]
    return tuple(each and Layout(each.dtype, tuple(each.shape or ())) for each in padded)


@functools.lru_cache(256)  # every layer of a model asks the same
def _refusal(
    op_type: str, inputs: tuple[Layout | None, ...], attributes: tuple[tuple[str, Any], ...], soc: str | None
) -> str | None:
    operator = operator_of(op_type)
    outputs, _ = operator.infer(inputs, dict(attributes))
    if not soc:
        return None
    arguments = [*(layout and describe(layout) for layout in (*inputs, *outputs)), *(value for _, value in attributes)]
    return chip_refusal(operator.declaration, arguments, find_chip(soc))
