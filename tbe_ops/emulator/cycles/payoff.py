"""What an operator's payoff.py offers to `fuse`: `PAYOFFS`, by function name."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tbe_ops.emulator.cycles.budget import Budget


class Node(NamedTuple):
    """A node of ours, as far as its kernel depends on it. The dictionaries are by the declaration's names."""

    operator: str
    soc: str
    dtypes: Mapping[str, str]  # of the inputs that are given
    shapes: Mapping[str, tuple[int, ...]]  # the model's own, with -1 for an open size
    attributes: Mapping[str, Any]  # all of them


class Times(NamedTuple):
    """Modelled, in µs."""

    fused: float
    unfused: float | None = None


class Payoff(NamedTuple):
    """The functions get the first input's shape, without open sizes, and pay the budget before they time a launch."""

    times: Callable[[Node, tuple[int, ...], Budget], Times | None]  # None if the kernel's schedule is CANN's own
    # Only where `times` has the unfused nodes too, and depends on no more than the number of rows and their length:
    baseline: str = ""  # what those nodes are
    without_overlap: Callable[[Node, tuple[int, ...], Budget], float] | None = None  # if Cube and Vector take turns
    after_product: str = ""  # what to say if a matrix product gives the first input
