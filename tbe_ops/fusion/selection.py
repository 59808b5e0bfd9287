"""Which of the nodes that a search finds go into the model."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tbe_ops.core.declarations import attributes_from_node
from tbe_ops.core.input_shapes import DeclaredShapes, InputShapes
from tbe_ops.emulator.cycles.payoff import Node
from tbe_ops.fusion.dtypes import misfit, narrowing, remedy
from tbe_ops.fusion.options import Options
from tbe_ops.fusion.report import Report
from tbe_ops.fusion.support import inferred_shape, refusal
from tbe_ops.fusion.timing import Timings, Use
from tbe_ops.operators.registry import operator_of
from tbe_ops.patterns import TensorType


@dataclass(frozen=True)
class Candidate:
    """A node of ours that computes what some of the model's nodes do. Inputs have their declared order."""

    name: str  # of the place, as a near miss gives it
    op_type: str
    inputs: Sequence[TensorType | None]  # as the model itself has them, whatever it is fed
    attributes: Mapping[str, Any]
    # The first input's shape if the model is fed these shapes, with -1 for a size that cannot be worked out.
    shape_at: Callable[[InputShapes], Sequence[int] | None]
    # An input's value by its place, or None unless it is stored. It may be large, and is read only when asked for.
    constant: Callable[[int], np.ndarray | None]
    replaced: Collection[str] = ()  # the names of the nodes that it stands for
    follows_product: bool = False  # the first input is a matrix product's result, with or without a bias


@dataclass(frozen=True)
class Verdict:
    """Without a refusal, emit the node with these changes. Its outputs keep the dtypes of what they replace."""

    refusal: str | None = None
    casts: Mapping[int, str] = field(default_factory=dict)  # by an input's place, the dtype to cast it to first
    attributes: Mapping[str, Any] = field(default_factory=dict)  # to add to the candidate's


class Selection:
    """For one model. A search asks `judge` as often as it likes, and calls `take` once for each node that it emits."""

    def __init__(self, options: Options, inputs: DeclaredShapes) -> None:
        self.options = options
        self.dtypes = {"float32"}  # that the taken nodes work in
        self._shapes = options.expected_shapes(inputs)
        self._timings = Timings()
        self._uses: list[Use] = []
        self._absent: list[str] = []

    def note_nodes(self, names: Collection[str]) -> None:
        self._absent = [name for name in self.options.keep_dtype if name not in names]

    def judge(self, candidate: Candidate) -> Verdict:
        options, declaration = self.options, operator_of(candidate.op_type).declaration
        if reason := options.exclusion(declaration.name):
            return Verdict(reason)
        is_kept = bool(options.dtype) and not set(options.keep_dtype).isdisjoint(candidate.replaced)
        verdict = (
            Verdict(None, *narrowing(declaration, candidate.inputs)) if options.dtype and not is_kept else Verdict()
        )
        inputs, attributes = _changed(candidate, verdict)
        if reason := refusal(candidate.op_type, inputs, attributes, options.soc):
            if advice := options.soc and remedy(declaration, inputs, options.soc):
                reason += f"; {'it was asked to keep its dtype' if is_kept else advice}"
            return Verdict(reason)
        for place in verdict.casts:
            if (weight := candidate.constant(place)) is not None and (reason := misfit(weight)):
                advice = "; list the node in ATC's --keep_dtype, or ATC may round it too" * (options.target == "atc")
                return Verdict(f"{declaration.inputs[place].name} does not fit float16: {reason}{advice}")
        if options.soc and not options.force and (reason := self._timings.loss(self._use(candidate, verdict))):
            return Verdict(f"{reason}; --force fuses it")
        return verdict

    def take(self, candidate: Candidate, verdict: Verdict) -> None:
        assert candidate.inputs[0]
        self.dtypes.add(verdict.casts.get(0, candidate.inputs[0].dtype))
        if self.options.soc:
            self._uses.append(self._use(candidate, verdict))

    def explain(self, report: Report) -> None:
        """Add what the cycle model says of the nodes that were taken, and which names were given in vain."""
        report.warnings += [f"{name!r} is to keep its dtype, but no node has that name" for name in self._absent]
        report.modelled = self._timings.estimates(self._uses)

    def _use(self, candidate: Candidate, verdict: Verdict) -> Use:
        assert self.options.soc
        declaration = operator_of(candidate.op_type).declaration
        inputs, attributes = _changed(candidate, verdict)
        given = {each.name: tensor for each, tensor in zip(declaration.inputs, inputs, strict=False) if tensor}
        node = Node(
            declaration.name,
            self.options.soc,
            {name: tensor.dtype for name, tensor in given.items()},
            {name: tuple(tensor.shape or ()) for name, tensor in given.items()},
            attributes_from_node(declaration, attributes),
        )
        own = inferred_shape(candidate.op_type, inputs, attributes)
        fed = [tuple(map(max, own, candidate.shape_at(shapes) or own)) for shapes in self._shapes]
        return Use(node, fed, candidate.follows_product)


def _changed(candidate: Candidate, verdict: Verdict) -> tuple[list[TensorType | None], dict[str, Any]]:
    inputs = [
        each and each._replace(dtype=verdict.casts.get(place, each.dtype))
        for place, each in enumerate(candidate.inputs)
    ]
    return inputs, {**candidate.attributes, **verdict.attributes}
