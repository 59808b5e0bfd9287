"""What fusing a model did."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tbe_ops.core.declarations import declarations
from tbe_ops.core.errors import ArgumentError
from tbe_ops.fusion.fused_nodes import FusedModel
from tbe_ops.fusion.verification import Verification
from tbe_ops.operators.registry import operator_of


class NearMiss(NamedTuple):
    """Nodes that look like one of our operators and were left alone."""

    node: str
    operator: str
    reason: str


@dataclass
class Estimate:
    """What the cycle model says of the nodes of one kind that were fused. A time is for all of them, or None."""

    nodes: int
    before_us: float | None = None
    after_us: float | None = None
    pays_from_rows: int | None = None  # only where their number of rows can vary
    notes: list[str] = field(default_factory=list)


@dataclass
class Report:
    """If verification did not pass, no output was written."""

    framework: str  # "onnx" or "tensorflow"
    fused: dict[str, int] = field(default_factory=dict)  # by operator type
    near_misses: list[NearMiss] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    inputs: dict[str, tuple[int, ...] | None] = field(default_factory=dict)  # -1: unknown size; None: unknown rank
    verification: Verification | None = None
    modelled: dict[str, Estimate] = field(default_factory=dict)  # by kind; only for a chip

    @property
    def totals(self) -> dict[str, int]:
        """By kind, such as "LayerNorm". A form with a residual add counts as its norm."""
        totals: Counter[str] = Counter()
        for op_type, count in self.fused.items():
            totals[kind_of(op_type)] += count
        return dict(totals)

    def to_json(self) -> dict[str, Any]:
        return {
            **asdict(self),
            "totals": self.totals,
            "near_misses": [miss._asdict() for miss in self.near_misses],
            "verification": self.verification and {**asdict(self.verification), "passed": self.verification.passed},
        }


def kind_of(op_type: str) -> str:
    """Such as "LayerNorm", for that operator and its variants."""
    declaration = operator_of(op_type).declaration
    return declarations().get(declaration.variant_of, declaration).op_type.removeprefix("Fused")


class AlreadyFusedError(ArgumentError):
    """The model has our nodes, and nothing more is fused. It can go to ATC; `report` describes it."""

    def __init__(self, model: Path, report: Report, fused: FusedModel) -> None:
        left = [f"No {operator} at {node}: {reason}" for node, operator, reason in report.near_misses[:1]]
        summary = f"{model} is already fused: it has {', '.join(report.fused)}, and nothing more to fuse"
        super().__init__("\n".join([summary, *left, *report.warnings]))
        self.report, self.fused = report, fused
