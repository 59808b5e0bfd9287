"""Addresses for on-chip tensors. A tensor lives from its declaration to the end of its scope."""

from tbe_ops.core.chips import Chip
from tbe_ops.emulator.tbe.tik.program import Allocate, Branch, Buffer, Loop, Statement, capacities, round_up
from tbe_ops.emulator.tbe.tik.tensor import start_alignment
from tbe_ops.emulator.tbe.tik.trap import Trap

Levels = dict[str, int]  # the first free byte of each memory


def lay_out(body: list[Statement], chip: Chip) -> tuple[tuple[Buffer, ...], Levels]:
    """Set every tensor's address and every loop's copy strides. Returns the tensors, and each memory's peak use."""
    layout = _Layout(chip)
    usage = layout.place(body, dict.fromkeys(layout.capacity, 0), 1)
    return tuple(layout.buffers), usage


class _Layout:
    def __init__(self, chip: Chip) -> None:
        self.chip, self.capacity = chip, capacities(chip)
        self.buffers: list[Buffer] = []

    def place(self, body: list[Statement], levels: Levels, copies: int) -> Levels:
        levels, peaks = dict(levels), [levels]
        for statement in body:
            match statement:
                case Allocate(buffer):
                    unit = start_alignment(buffer.scope, "float32")
                    buffer.address, buffer.copies = levels[buffer.scope], copies
                    levels[buffer.scope] += round_up(buffer.size, unit)
                    self.buffers.append(buffer)
                    self._check(levels, buffer.scope, f"with {buffer.name}", buffer)
                case Branch(arms):
                    peaks += [self.place(arm.body, levels, copies) for arm in arms]
                case Loop():
                    peaks.append(self._place_threads(statement, levels, copies))
        return {scope: max(level[scope] for level in (levels, *peaks)) for scope in levels}

    def _place_threads(self, loop: Loop, levels: Levels, copies: int) -> Levels:
        one = self.place(loop.body, levels, copies * loop.threads)
        loop.copy_strides = {scope: one[scope] - levels[scope] for scope in levels}
        peak = {scope: levels[scope] + loop.threads * stride for scope, stride in loop.copy_strides.items()}
        for scope in peak:
            self._check(peak, scope, f"with {loop.threads} copies of this loop's tensors", loop)
        return peak

    def _check(self, levels: Levels, scope: str, reason: str, culprit: Buffer | Loop) -> None:
        if levels[scope] > self.capacity[scope]:
            cause = f"{reason}, {scope} must hold {levels[scope]} bytes; {self.chip.name} has {self.capacity[scope]}"
            raise Trap("capacity", cause, culprit.location)
