"""Timing several contenders in one process, on a noisy machine."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

WARM_UP_SECONDS = 0.015
TURN_SECONDS = 0.03
# After two undisturbed turns, a formulation this much slower than another of the same contender takes no more turns.
HOPELESS = 1.5
# A turn is disturbed if threads queued for a core for this share of it. With one core taken by another process,
# each OpenMP barrier costs a time slice, and a 30 µs call takes 8 ms.
DISTURBED = 0.2


@dataclass(frozen=True)
class Formulation:
    """One way in which a contender computes a case. Only `call` is timed."""

    name: str
    call: Callable[[], Any]  # returns one result or a sequence of them
    to_numpy: Callable[[Any], np.ndarray] = np.asarray
    scope: Callable[[], AbstractContextManager[Any]] = nullcontext
    warms_up: bool = True  # a whole model gains nothing by it

    def results(self) -> list[np.ndarray]:
        with self.scope():
            returned = self.call()
            return [self.to_numpy(item) for item in (returned if isinstance(returned, list | tuple) else [returned])]


@dataclass(frozen=True)
class Turn:
    median_us: float
    disturbed: bool


@dataclass(frozen=True)
class Timing:
    formulation: str
    median_us: float  # of the undisturbed turns, if there were any
    rounds_us: list[float]
    disturbed: bool  # in more than half of the turns


def race(contenders: Mapping[str, Sequence[Formulation]], rounds: int) -> dict[str, Timing]:
    """Give every formulation a turn in each round, and return the timing of each contender's fastest."""
    records: dict[str, dict[Formulation, list[Turn]]] = {
        name: {formulation: [] for formulation in formulations} for name, formulations in contenders.items()
    }
    for index in range(rounds):
        order = [entry for own in records.values() for entry in own.items()]
        for formulation, turns in order[:: -1 if index % 2 else 1]:
            turns.append(_turn(formulation))
        records = {name: _hopeful(own) for name, own in records.items()}
    return {
        name: min((_timing(*entry) for entry in own.items()), key=lambda timing: timing.median_us)
        for name, own in records.items()
    }


def _undisturbed_us(turns: list[Turn]) -> list[float]:
    return [turn.median_us for turn in turns if not turn.disturbed]


def _timing(formulation: Formulation, turns: list[Turn]) -> Timing:
    every, calm = [turn.median_us for turn in turns], _undisturbed_us(turns)
    return Timing(formulation.name, statistics.median(calm or every), every, 2 * len(calm) < len(every))


def _hopeful(own: dict[Formulation, list[Turn]]) -> dict[Formulation, list[Turn]]:
    best = min(turn.median_us for turns in own.values() for turn in turns)
    return {
        formulation: turns
        for formulation, turns in own.items()
        if len(_undisturbed_us(turns)) < 2 or min(turn.median_us for turn in turns) <= HOPELESS * best
    }


def _turn(formulation: Formulation) -> Turn:
    """Time calls once the formulation's own threads are awake and everyone else's asleep."""
    wait_until_idle()
    gc.disable()
    try:
        with formulation.scope():
            _repeat(formulation.call, WARM_UP_SECONDS * formulation.warms_up)
            before = _seconds_queued()
            times = _repeat(formulation.call, TURN_SECONDS)
            queued = _seconds_queued() - before
    finally:
        gc.enable()
    return Turn(statistics.median(times) * 1e6, queued > DISTURBED * sum(times))


def _seconds_queued() -> float:
    """How long this process's threads have been ready to run with no core to run on."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has just ended
            nanoseconds += int(path.read_text().split()[1])
    return nanoseconds / 1e9


def _repeat(call: Callable[[], Any], seconds: float) -> list[float]:
    clock = time.perf_counter
    times = []
    end = clock()
    deadline = end + seconds
    while end < deadline:
        start = clock()
        call()
        end = clock()
        times.append(end - start)
    return times


def wait_until_idle() -> None:
    """Thread pools spin after their last job, on the cores that the next contender needs. Wait up to a second."""
    pause = 0.012  # longer than a scheduler tick, at which a running thread's time is counted
    deadline = time.perf_counter() + 1
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(pause)
        if time.process_time() - used < pause / 10:
            return
