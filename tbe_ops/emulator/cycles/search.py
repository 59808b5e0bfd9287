"""The search for a kernel's fastest tiles."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from tbe_ops.emulator.aicore.trace import Trace
from tbe_ops.emulator.cycles.budget import Budget, PastLimitError
from tbe_ops.emulator.cycles.model import time_launch

Tiles = Any  # a NamedTuple of numbers from impl/, which can be imported only inside `emulate`

FINALISTS = 2  # are timed at full length, beside the default and the end of each climb


class TilingSpace(NamedTuple):
    key: str  # in a tuning file
    default: Tiles
    families: Sequence[Sequence[Tiles]]  # all tilings that fit; a climb stays within one family
    # Builds the kernel for a launch that is so many times shorter. Returns it with its tensors' sizes in bytes.
    launch: Callable[[Tiles, float], tuple[Trace, dict[str, int]]]
    shortening: Callable[[Tiles], float]  # how many times shorter a trial may be, and still tell the time


class Tuning(NamedTuple):
    key: str  # in a tuning file
    tiles: Tiles
    microseconds: float
    default_tiles: Tiles
    default_us: float
    tried: int
    fitting: int


def search(space: TilingSpace, on_trial: Callable[[Tiles, float], None]) -> Tuning:
    """Climb to the best neighbour until there is none, in each family from the tiling nearest to the default.

    Trials and finalists each get half of the model's limit, and those that no longer fit are left out.
    """
    for_trials, for_finalists = Budget(1 / 2), Budget(1 / 2)
    launch = space.launch(space.default, 1)
    for_finalists.spend(launch[0])
    times = {space.default: time_launch(*launch).microseconds}
    estimates: dict[Tiles, float] = {}

    def estimate(tiles: Tiles) -> float:
        if tiles not in estimates:
            scale = space.shortening(tiles)
            with suppress(PastLimitError):
                trace, sizes = space.launch(tiles, scale)
                for_trials.spend(trace)
                trial = time_launch(trace, sizes)
                estimates[tiles] = trial.launch_us + (trial.microseconds - trial.launch_us) * scale
                on_trial(tiles, estimates[tiles])
        return estimates.get(tiles, math.inf)

    summits = []
    for family in space.families:
        best = min(family, key=partial(_distance, space.default))
        while (better := min([best, *_neighbours(best, family)], key=estimate)) != best:
            best = better
        summits.append(best)
    finalists = {*summits, *sorted(estimates, key=estimate)[:FINALISTS]}
    with suppress(PastLimitError):
        for tiles in sorted(estimates, key=estimate):
            if tiles in finalists and tiles not in times:
                launch = space.launch(tiles, 1)
                for_finalists.spend(launch[0])
                times[tiles] = time_launch(*launch).microseconds
    winner, fitting = min(times, key=times.__getitem__), sum(map(len, space.families))
    return Tuning(space.key, winner, times[winner], space.default, times[space.default], len(estimates), fitting)


def _distance(first: Tiles, second: Tiles) -> float:
    return sum(abs(a - b) for a, b in zip(first, second, strict=True))


def _neighbours(tiles: Tiles, family: Sequence[Tiles]) -> list[Tiles]:
    """For each choice, the tilings with the next smaller and the next larger value, and the rest as near as fits."""
    found = []
    for field, value in enumerate(tiles):
        values = sorted({other[field] for other in family})
        place = values.index(value)
        for wanted in values[max(0, place - 1) : place] + values[place + 1 : place + 2]:
            matching = (other for other in family if other[field] == wanted)
            found.append(min(matching, key=partial(_distance, tiles)))
    return found
