"""Moving float32 values within rows, by less than a block, without scalar loops.

No instruction on all three chips gathers elements. But a transposition cuts a buffer into 16 lanes and gives each value
two blocks of its own, shared with the same value of the other lanes, and blocks can be moved freely.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

from .program import FLOAT32_PER_BLOCK, Program, Tensor
from .rows import copy_bursts

_LANES = 16
GRANULE = 4 * _LANES * FLOAT32_PER_BLOCK  # half of it still takes two repeats; vnchwconv treats one specially


class Run(NamedTuple):
    """In every period, `length` values go from one place to another."""

    to: int
    start: int
    length: int


class Shuffle(NamedTuple):
    runs: Sequence[Run]
    target_period: int
    source_period: int

    def apply(self, program: Program, target: Tensor, source: Tensor, scratch: Tensor, length: int) -> None:
        """Fill `length` values of `target`. Each sixteenth of them must be whole periods and whole blocks.

        `scratch` may be the source, which is then lost.
        """
        periods = length // _LANES // self.target_period
        _transpose(program, target, source, periods * self.source_period, into_lanes=False)
        pitches = (2 * self.source_period, 2 * self.target_period)
        for run in self.runs:
            copy_bursts(
                program, scratch, run.to * _LANES, target, run.start * _LANES, periods, 2 * run.length, *pitches
            )
        _transpose(program, target, scratch, periods * self.target_period, into_lanes=True)


def _transpose(program: Program, target: Tensor, source: Tensor, lane_length: int, into_lanes: bool) -> None:
    """As 16-bit halves, which every chip transposes natively."""
    lanes, across = (2 * lane_length, 1), (_LANES, _LANES)  # halves between addresses, and blocks between repeats
    (target_step, target_stride), (source_step, source_stride) = (lanes, across) if into_lanes else (across, lanes)
    target, source = target.reinterpret_cast_to("float16"), source.reinterpret_cast_to("float16")
    targets = [target[index * target_step] for index in range(_LANES)]
    sources = [source[index * source_step] for index in range(_LANES)]
    repeats = lane_length // FLOAT32_PER_BLOCK
    strides = (target_stride, source_stride) if repeats > 1 else (0, 0)  # a lone repeat would add them at once
    program.tik.vnchwconv(False, False, targets, sources, repeats, *strides)
