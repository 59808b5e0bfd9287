"""Which of the nodes that a search finds go into the model."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tbe_ops.core.input_shapes import DeclaredShapes, InputShapes
from tbe_ops.fusion.options import Options
from tbe_ops.fusion.report import Report
from tbe_ops.fusion.support import refusal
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
    # An input's value by its place, or None unless it is a constant. It may be large, and is read only when asked for.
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

    def judge(self, candidate: Candidate) -> Verdict:
        reason = self.options.exclusion(operator_of(candidate.op_type).name)
        return Verdict(reason or refusal(candidate.op_type, candidate.inputs, candidate.attributes, self.options.soc))

    def take(self, candidate: Candidate, verdict: Verdict) -> None:
        assert candidate.inputs[0]
        self.dtypes.add(verdict.casts.get(0, candidate.inputs[0].dtype))

    def explain(self, report: Report) -> None:
        """Add what was learnt about the nodes that were taken."""
