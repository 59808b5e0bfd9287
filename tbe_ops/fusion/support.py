"""Whether a node that a rewrite wants to emit is one that our operator takes."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tbe_ops.backends.sim.binaries import cann_arguments
from tbe_ops.core.binding import Layout
from tbe_ops.core.chips import Chip, find_chip
from tbe_ops.core.errors import ArgumentError
from tbe_ops.operators.registry import operator_of

UNKNOWN = -1

_ANY_SIZE = 1 << 20  # stands for every unknown size, so two unknown sizes count as equal
_EASY_SIZE = 16  # stands for a size that may yet be fixed: one block, which every chip takes


class Operand(NamedTuple):
    dtype: str  # NumPy's name
    shape: Sequence[int] | None  # -1 for an unknown size; None for an unknown rank


class FusedNode(NamedTuple):
    """A node of ours that a model came with. An input is None if it is absent, or if its dtype is unknown."""

    name: str
    op_type: str
    inputs: Sequence[Operand | None]
    attributes: Mapping[str, Any]


def check_fused_nodes(model: Path, nodes: Sequence[FusedNode], chip: Chip, roundable: Collection[str]) -> list[str]:
    """Raise ArgumentError if what is known of a node shows that the chip cannot run it.

    ATC may turn the `roundable` dtypes into float16. Returns a warning for each operator that depends on that.
    """
    warnings = []
    for node in nodes:
        if reason := _chip_refusal(node, chip):
            inputs = [x._replace(dtype="float16") if x and x.dtype in roundable else x for x in node.inputs]
            if _chip_refusal(node._replace(inputs=inputs), chip):
                raise ArgumentError(
                    f"{model}: {chip.name} cannot run its {node.op_type} node {node.name!r}: {reason}. "
                    "Give the original model, so that only what this chip runs is fused"
                )
            warnings.append(f"ATC will have to run {node.op_type} in float16 on {chip.name}: {reason}")
    return list(dict.fromkeys(warnings))


def _chip_refusal(node: FusedNode, chip: Chip) -> str | None:
    schema = operator_of(node.op_type).schema.for_chip(chip.short_name)
    if schema is None:
        return "the chip lacks this operator"
    known = [(tensor, given.dtype) for tensor, given in zip(schema.inputs, node.inputs, strict=False) if given]
    if not any(all(tensor.dtypes[k] == dtype for tensor, dtype in known) for k in range(len(schema.inputs[0].dtypes))):
        return "it has no kernel for " + ", ".join(f"{dtype} {tensor.name}" for tensor, dtype in known)
    if not node.inputs or not all(given and given.shape is not None for given in node.inputs):
        return None
    inputs = [
        Operand(given.dtype, [_EASY_SIZE if size == UNKNOWN else size for size in given.shape or ()])
        for given in filter(None, node.inputs)
    ]
    if refusal(node.op_type, inputs, node.attributes):  # then the guess at the sizes may be wrong
        return None
    return refusal(node.op_type, inputs, node.attributes, chip.name)


def refusal(
    op_type: str, inputs: Sequence[Operand | None], attributes: Mapping[str, Any], soc: str | None = None
) -> str | None:
    """Why the node is not valid by op_info or, given `soc`, not supported on that chip. None if it is fine.

    Inputs and attributes have op_info's order and names. Absent ones may be left out. An unknown size equals only
    another unknown size: fill in those that you know, and make sure yourself that the rest agree.
    """
    operator = operator_of(op_type)
    for tensor, operand in zip(operator.schema.inputs, inputs, strict=False):
        if operand and operand.shape is None:
            return f"the rank of {tensor.name} is unknown"
    operands = tuple(operand and Operand(operand.dtype, tuple(operand.shape or ())) for operand in inputs)
    return _refusal(op_type, operands, tuple(operator.options(attributes).items()), soc and find_chip(soc).name)


@functools.lru_cache(256)  # every layer of a model asks the same
def _refusal(
    op_type: str, inputs: tuple[Operand | None, ...], options: tuple[tuple[str, Any], ...], soc: str | None
) -> str | None:
    operator = operator_of(op_type)
    layouts = [
        operand and Layout(operand.dtype, tuple(_ANY_SIZE if size == UNKNOWN else size for size in operand.shape or ()))
        for operand in (*inputs, *[None] * (len(operator.schema.inputs) - len(inputs)))
    ]
    try:
        binding = operator.bind(layouts, dict(options))
        if soc:
            open_axes = tuple(
                [axis for axis, size in enumerate(layout.shape if layout else ()) if size == _ANY_SIZE]
                for layout in layouts
            )
            binding = replace(binding, open_axes=open_axes, alternative_inputs=None)
            cann_arguments(operator.schema, layouts, binding, find_chip(soc), dynamic=True)
    except ArgumentError as error:
        return str(error).replace(str(_ANY_SIZE), str(UNKNOWN)).partition(" (convert it")[0]
    return None
