"""Whether a node that a rewrite wants to emit is one that our operator takes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tbe_ops.backends.sim.binaries import chip_refusal, describe
from tbe_ops.core.binding import Layout
from tbe_ops.core.chips import find_chip
from tbe_ops.core.declarations import UNKNOWN as UNKNOWN
from tbe_ops.core.declarations import attributes_from_node
from tbe_ops.core.errors import ArgumentError
from tbe_ops.operators.registry import operator_of


class Operand(NamedTuple):
    dtype: str  # NumPy's name
    shape: Sequence[int] | None  # -1 for an unknown size; None for an unknown rank


def refusal(
    op_type: str, inputs: Sequence[Operand | None], attributes: Mapping[str, Any], soc: str | None = None
) -> str | None:
    """Why the declaration does not allow the node or, given `soc`, that chip does not run it. None if it is fine.

    Inputs and attributes have their declared order and names. Absent ones may be left out. An unknown size may equal
    any other, so make sure yourself that those agree.
    """
    declaration = operator_of(op_type).declaration
    layouts: list[Layout | None] = [None] * len(declaration.inputs)
    for place, (each, operand) in enumerate(zip(declaration.inputs, inputs, strict=False)):
        if operand and operand.shape is None:
            return f"the rank of {each.name} is unknown"
        layouts[place] = operand and Layout(operand.dtype, tuple(operand.shape or ()))
    try:
        checked = tuple(attributes_from_node(declaration, attributes).items())
        return _refusal(op_type, tuple(layouts), checked, soc and find_chip(soc).name)
    except ArgumentError as error:
        return str(error)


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
