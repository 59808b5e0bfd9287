"""The modelled time of a norm in a model. What CANN makes of the unfused nodes is not modelled."""

import math

from tbe_ops.emulator.cycles.budget import Budget
from tbe_ops.emulator.cycles.payoff import Node, Payoff, Times
from tbe_ops.operators.norms.profile import PROFILERS, profile


def _times(node: Node, shape: tuple[int, ...], budget: Budget) -> Times | None:
    if [axis % len(shape) for axis in node.attributes["axes"]] != [len(shape) - 1]:  # then the kernel is not in TIK
        return None
    dtype, gamma = node.dtypes["x"], node.dtypes.get("gamma")
    weights = "absent" if gamma is None else "same" if gamma == dtype else gamma
    sizes = math.prod(shape[:-1]), shape[-1]
    return Times(profile(node.operator, node.soc, sizes, budget, dtype=dtype, weights=weights).timing.microseconds)


PAYOFFS = dict.fromkeys(PROFILERS, Payoff(_times))
