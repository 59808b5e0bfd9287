"""Whether a chip can run the nodes of ours that a model came with."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tbe_ops.core.chips import Chip
from tbe_ops.core.declarations import UNKNOWN, combinations_on
from tbe_ops.core.errors import ArgumentError
from tbe_ops.fusion.support import Operand, refusal
from tbe_ops.operators.registry import operator_of

_EASY_SIZE = 16  # stands for a size that may yet be fixed: one block, which every chip takes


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
    declaration = operator_of(node.op_type).declaration
    combinations = combinations_on(declaration, chip)
    if not combinations:
        return "the chip lacks this operator"
    known = {each.name: given.dtype for each, given in zip(declaration.inputs, node.inputs, strict=False) if given}
    if not any(all(row[name][0] == dtype for name, dtype in known.items()) for row in combinations):
        return "it has no kernel for " + ", ".join(f"{dtype} {name}" for name, dtype in known.items())
    inputs = [
        given
        and Operand(given.dtype, given.shape and [_EASY_SIZE if size == UNKNOWN else size for size in given.shape])
        for given in node.inputs
    ]
    if refusal(node.op_type, inputs, node.attributes):  # then too little is known, or the guess at the sizes is wrong
        return None
    return refusal(node.op_type, inputs, node.attributes, chip.name)
