"""The modelled time of RoPE in a model. What CANN makes of the unfused nodes is not modelled."""

from tbe_ops.emulator.cycles.budget import Budget
from tbe_ops.emulator.cycles.payoff import Node, Payoff, Times
from tbe_ops.operators.rope.profile import profile


def _times(node: Node, shape: tuple[int, ...], budget: Budget) -> Times:
    """With the tables that `profile` has, whatever the model's are."""
    layout = node.attributes["layout"]
    found = profile(
        node.soc,
        [shape[layout.index(axis)] for axis in "BSND"],
        budget,
        dtype=node.dtypes["x"],
        mode=node.attributes["mode"],
        layout=layout,
        rotary_dim=node.attributes["rotary_dim"] or None,
        positions="positions" in node.dtypes,
    )
    return Times(found.timing.microseconds)


PAYOFFS = {"rope": Payoff(_times)}
