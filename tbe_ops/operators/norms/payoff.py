"""The modelled time of a norm in a model. What CANN makes of the unfused nodes is not modelled."""

import math

from tbe_ops.backends.sim.binaries import chip_form, describe
from tbe_ops.core.binding import Layout
from tbe_ops.core.chips import find_chip
from tbe_ops.emulator.cycles.budget import Budget
from tbe_ops.emulator.cycles.payoff import Node, Payoff, Times
from tbe_ops.operators.norms.profile import PROFILERS, profile
from tbe_ops.operators.registry import operators


def _times(node: Node, shape: tuple[int, ...], budget: Budget) -> Times | None:
    if not _runs_in_tik(node):
        return None
    dtype, gamma = node.dtypes["x"], node.dtypes.get("gamma")
    weights = "absent" if gamma is None else "same" if gamma == dtype else gamma
    sizes = math.prod(shape[:-1]), shape[-1]
    return Times(profile(node.operator, node.soc, sizes, budget, dtype=dtype, weights=weights).timing.microseconds)


def _runs_in_tik(node: Node) -> bool:
    operator = operators()[node.operator]
    declaration = operator.declaration
    inputs = [
        Layout(node.dtypes[each.name], node.shapes[each.name]) if each.name in node.dtypes else None
        for each in declaration.inputs
    ]
    tensors = [layout and describe(layout) for layout in (*inputs, *operator.infer(inputs, node.attributes)[0])]
    return chip_form(declaration, [*tensors, *node.attributes.values()], find_chip(node.soc))[0] is not declaration


PAYOFFS = dict.fromkeys(PROFILERS, Payoff(_times))
