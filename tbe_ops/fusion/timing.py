"""What the cycle model says of one model's nodes, within a fixed amount of work."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tbe_ops.core.chips import find_chip
from tbe_ops.core.declarations import UNKNOWN
from tbe_ops.core.errors import ArgumentError
from tbe_ops.emulator.cycles.budget import Allowance, Budget
from tbe_ops.emulator.cycles.payoff import Node, Payoff, Times
from tbe_ops.fusion.report import Estimate, kind_of
from tbe_ops.operators.registry import operators

# Work is counted in the model's steps, not in seconds, so that a busy machine decides as an idle one does.
_STEPS = 450_000  # about 6 s
_STEPS_TO_BUILD, _STEPS_TO_ASK = 28_000, 8_000  # what a kernel and a shape cost before an instruction is followed
_ROWS_TRIED = (1, 16, 64, 256, 1024, 4096)  # where the number of rows is open

Shape = tuple[int, ...]
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Use:
    """A node and what it will be fed."""

    node: Node
    shapes: Sequence[Shape]  # of the first input, for each set of shapes that the model is fed
    follows_product: bool

    @property
    def payoff(self) -> Payoff | None:
        module = operators()[self.node.operator].part("payoff")
        return module.PAYOFFS.get(self.node.operator) if module else None

    @property
    def largest(self) -> Shape | None:
        """None if a size is open."""
        return None if any(UNKNOWN in shape for shape in self.shapes) else max(self.shapes, key=math.prod)

    @property
    def varies(self) -> bool:
        return self.largest is None or len(set(self.shapes)) > 1

    def with_rows(self, rows: int) -> Shape:
        return rows, self.shapes[0][-1]


class Timings:
    def __init__(self) -> None:
        self._budget = Allowance(_STEPS)
        self._built: set[str] = set()
        self._answers: dict[tuple[Any, str, Shape], Any] = {}

    def loss(self, use: Use) -> str | None:
        """Why the node is better left out, judged at its largest shape. With open sizes it never is."""
        payoff, shape = use.payoff, use.largest
        if not (payoff and payoff.baseline and shape and math.prod(shape)):
            return None
        where = f"at {_rows(math.prod(shape[:-1]))} on {use.node.soc}"
        if not (times := self._ask(payoff.times, use, shape)):
            return f"it may be slower {where}: modelling it would pass the limit on the work of deciding"
        if not _loses(times):
            return None
        return (
            f"it is modelled to be slower {where}: {times.fused:,.1f} µs against {times.unfused:,.1f} for "
            f"{payoff.baseline} ({_speedup(times):.2f}×)"
        )

    def estimates(self, uses: Sequence[Use]) -> dict[str, Estimate]:
        """By kind. What is left of the budget goes first to the nodes that have a baseline."""
        counts = Counter(map(repr, uses))  # every layer of a model has the same
        kinds = defaultdict(list)
        for use in {repr(use): use for use in uses}.values():
            kinds[kind_of(operators()[use.node.operator].declaration.op_type)].append(use)
        compared = [use for group in kinds.values() for use in group if use.payoff and use.payoff.baseline]
        for use in compared:
            self._at_largest(use)
        for rows in _ROWS_TRIED:  # few rows cost little, so every node gets those
            for use in compared:
                if use.varies:
                    self._times(use, use.with_rows(rows))
        order = sorted(kinds, key=lambda kind: kinds[kind][0] not in compared)
        return dict(sorted((kind, self._estimate(kinds[kind], counts)) for kind in order))

    def _estimate(self, uses: Sequence[Use], counts: Counter[str]) -> Estimate:
        estimate, payoff = Estimate(sum(counts[repr(use)] for use in uses)), uses[0].payoff
        timed = [(times, counts[repr(use)]) for use in uses if (times := self._at_largest(use))]
        if len(timed) == len(uses):
            estimate.after_us = sum(times.fused * count for times, count in timed)
            if payoff and payoff.baseline:
                estimate.before_us = sum((times.unfused or 0) * count for times, count in timed)
            else:
                estimate.notes.append("what CANN makes of the unfused nodes is not modelled")
        elif payoff and any(use.largest is None for use in uses):
            estimate.notes.append("the sizes are open; --input-shape gives a time")
        else:
            estimate.notes.append("no time is modelled: CANN schedules it, or it is past the limit on deciding")
        if payoff and payoff.baseline:
            starts = [self._pays_from(use) for use in uses if use.varies]
            estimate.pays_from_rows = max(filter(None, starts)) if starts and all(starts) else None
            notes = [(note, use) for use in uses for note in self._notes(use, payoff)]
            for note in dict(notes):
                count = sum(counts[repr(use)] for each, use in notes if each == note)
                estimate.notes.append(note if count == estimate.nodes else f"for {count} of its nodes, {note}")
        return estimate

    def _notes(self, use: Use, payoff: Payoff) -> Iterator[str]:
        shape = use.largest
        if (times := self._at_largest(use)) and _loses(times):
            yield f"it is modelled to be slower ({_speedup(times):.2f}×), and is fused only by force"
        elif use.varies:
            curve = self._curve(use)
            yield _describe_curve(curve, self._pays_from(use))
            shape = shape or (use.with_rows(max(curve)) if curve else None)
        times = self._times(use, shape) if shape else None
        if shape and times and not _loses(times) and find_chip(use.node.soc).cube_vector_split:
            needs = "CANN to overlap the Cube and Vector cores, which is unconfirmed"
            serial = payoff.without_overlap and self._ask(payoff.without_overlap, use, shape)
            if not serial:
                yield f"the gain may need {needs}"
            elif _loses(times := times._replace(fused=serial)):
                rows = _rows(math.prod(shape[:-1]))
                yield f"the gain needs {needs}; without that it is {_speedup(times):.2f}× at {rows}"
        if use.follows_product:
            yield payoff.after_product

    def _curve(self, use: Use) -> dict[int, Times]:
        """By the number of rows, in rising order, up to the most that the node is fed."""
        tried: Collection[int] = _ROWS_TRIED
        if use.largest:
            most = math.prod(use.largest[:-1])
            tried = [*(rows for rows in tried if rows < most), most]
        return {rows: times for rows in tried if (times := self._times(use, use.with_rows(rows)))}

    def _pays_from(self, use: Use) -> int | None:
        curve = self._curve(use)
        last_loss = max((rows for rows, times in curve.items() if _loses(times)), default=0)
        return min((rows for rows in curve if rows > last_loss), default=None)

    def _at_largest(self, use: Use) -> Times | None:
        return self._times(use, use.largest) if use.largest else None

    def _times(self, use: Use, shape: Shape) -> Times | None:
        return self._ask(use.payoff.times, use, shape) if use.payoff and math.prod(shape) else None

    def _ask(self, question: Callable[[Node, Shape, Budget], Answer], use: Use, shape: Shape) -> Answer | None:
        """None if that is past the budget, or past another of the model's limits. It is asked only once."""
        node = use.node
        if use.payoff and use.payoff.baseline:
            shape = use.with_rows(math.prod(shape[:-1]))
        first = next(iter(node.shapes.values()))
        others = {name: each for name, each in node.shapes.items() if each != first}
        kernel = repr((node._replace(shapes=others), shape[-1]))
        key = question, kernel, shape
        if key not in self._answers:
            try:
                self._budget.pay(_STEPS_TO_ASK + (0 if kernel in self._built else _STEPS_TO_BUILD))
                if use.payoff and use.payoff.baseline:  # the others are built anew for each shape
                    self._built.add(kernel)
                self._answers[key] = question(node, shape, self._budget)
            except ArgumentError:
                self._answers[key] = None
        return self._answers[key]


def _speedup(times: Times) -> float:
    assert times.unfused is not None
    return times.unfused / times.fused


def _loses(times: Times) -> bool:
    return _speedup(times) < 1


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


def _describe_curve(curve: dict[int, Times], pays_from: int | None) -> str:
    if not curve:
        return "from how many rows it pays is not modelled: that would pass the limit on the work of deciding"
    points = ", ".join(f"{_speedup(times):.2f}× at {rows:,}" for rows, times in curve.items())
    if pays_from:
        return f"it is modelled to pay from {_rows(pays_from)} ({points})"
    return f"it does not pay at {_rows(max(curve))}, the most that were modelled ({points}); --skip leaves it out"
