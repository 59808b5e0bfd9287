"""Which earlier instructions a new one has to wait for, judged by the bounds of the bytes that each touches."""

from collections import defaultdict
from collections.abc import Hashable


class Use:
    """Reading, or writing, one range of bytes."""

    __slots__ = ("conflicts", "done")

    def __init__(self) -> None:
        self.conflicts: list[Use] = []
        self.done = 0.0  # when the latest such use ends


class Hazards:
    def __init__(self) -> None:
        self._uses: dict[Hashable, dict[tuple[int, int, bool], Use]] = defaultdict(dict)

    def use(self, memory: Hashable, start: int, end: int, writes: bool) -> Use:
        uses = self._uses[memory]
        if (start, end, writes) not in uses:
            new = uses[start, end, writes] = Use()
            for (other_start, other_end, other_writes), other in uses.items():
                if other_start < end and start < other_end and (writes or other_writes):
                    new.conflicts.append(other)
                    if other is not new:
                        other.conflicts.append(new)
        return uses[start, end, writes]
