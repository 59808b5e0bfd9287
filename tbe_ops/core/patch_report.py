"""What `patch` returns, in every framework."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class PatchReport:
    """By the names of a model's layers: the operator type that now does a layer's work, or why none does."""

    swapped: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {op_type}" for op_type, count in sorted(Counter(self.swapped.values()).items()))
        return "\n".join(
            [f"Swapped in {counts or 'nothing'}", *(f"Left {n}: {why}" for n, why in self.skipped.items())]
        )
