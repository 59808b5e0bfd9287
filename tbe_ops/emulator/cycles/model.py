"""Times a launch by following its busiest core, whose neighbours are taken to work in step with it."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from tbe_ops.core.chips import Chip
from tbe_ops.emulator.aicore.stream import Instruction, ResolvedCall
from tbe_ops.emulator.aicore.trace import Trace
from tbe_ops.emulator.cycles import constants
from tbe_ops.emulator.cycles.constants import PACKET_BYTES
from tbe_ops.emulator.cycles.costs import Cost, cost, packets
from tbe_ops.emulator.cycles.hazards import Hazards, Use
from tbe_ops.emulator.cycles.memory import Cache, Channel
from tbe_ops.emulator.emulation import current
from tbe_ops.emulator.tbe.tik.program import BARRIERS, CUBE_MEMORIES, Buffer, TikProgram


class Event(NamedTuple):
    pipe: str
    start: float  # cycles
    end: float
    form: ResolvedCall


@dataclass(frozen=True)
class ModelledLaunch:
    chip: Chip
    microseconds: float
    launch_us: float
    cores: int  # that have work
    block: int  # the one followed
    busy_us: Mapping[str, float]  # by pipe and shared link; a pipe's waits for a link are not counted
    bytes_moved: Mapping[str, int]  # by route, for the core followed
    hbm_bytes: int  # for the chip
    events: list[Event]

    @property
    def utilisation(self) -> dict[str, float]:
        return {name: busy / self.microseconds for name, busy in self.busy_us.items()}

    @property
    def bottleneck(self) -> str:
        shares = {**self.busy_us, "launch": self.launch_us}
        return max(shares, key=shares.__getitem__)


def built(kernel_name: str) -> TikProgram:
    """The TIK program of that name in the current `emulate` block."""
    program = current().kernels[kernel_name]
    assert isinstance(program, TikProgram)
    return program


def time_launch(
    trace: Trace, tensor_bytes: Mapping[str, int], *, overlap: bool = True, cached: Collection[str] = ()
) -> ModelledLaunch:
    """`tensor_bytes` has the real sizes of GM tensors, by name. L2 starts with only the tensors named in `cached`.

    Without `overlap`, a split core's cube and vector sides take turns.
    """
    program = trace.program
    chip = program.chip
    uses_cube = any(buffer.scope in CUBE_MEMORIES for buffer in program.buffers)
    available = chip.vector_cores if chip.cube_vector_split and not uses_cube else chip.ai_cores
    working = [block for block in range(trace.block_count) if _has_work(trace.instructions(block))] or [0]
    # However a kernel deals out its work, the odd pieces go to the first blocks or to the last.
    block = max(sorted({working[0], working[-1]}), key=lambda block: _work(trace.instructions(block), chip))
    cores, batches = min(len(working), available), math.ceil(len(working) / available)

    core = _Core(chip, cores)
    core.survey(trace.instructions(block), tensor_bytes, cached)
    events = core.run(trace.instructions(block), overlap or not chip.cube_vector_split)

    us_per_cycle = batches / chip.clock_mhz
    links = {"HBM": core.hbm, "L2 read": core.l2_read, "L2 write": core.l2_write}
    busy = dict(sorted(core.busy.items())) | {name: link.bytes / link.bytes_per_cycle for name, link in links.items()}
    launch_us = constants.LAUNCH_US + constants.LAUNCH_US_PER_BLOCK * trace.block_count
    return ModelledLaunch(
        chip=chip,
        microseconds=launch_us + max((event.end for event in events), default=0) * us_per_cycle,
        launch_us=launch_us,
        cores=cores,
        block=block,
        busy_us={name: cycles * us_per_cycle for name, cycles in busy.items()},
        bytes_moved=dict(sorted(core.moved.items())),
        hbm_bytes=round(core.hbm.bytes * len(working)),
        events=events,
    )


def time_fastest(
    traces: Iterable[Trace], tensor_bytes: Mapping[str, int], cached: Collection[str] = ()
) -> ModelledLaunch:
    timings = (time_launch(trace, tensor_bytes, cached=cached) for trace in traces)
    return min(timings, key=lambda timing: timing.microseconds)


def _has_work(instructions: Iterable[Instruction]) -> bool:
    """An idle block reads its tiling and may set up constants, but it multiplies and stores nothing."""
    return any(
        form.call.pipe == "M" or any(operand.writes and operand.buffer.scope == "GM" for operand in form.call.operands)
        for form, _, _ in instructions
    )


def _work(instructions: Iterable[Instruction], chip: Chip) -> float:
    """Rough cycles if nothing overlapped."""
    costs = ((cost(form, chip), count) for form, count in Counter(form for form, _, _ in instructions).items())
    return sum(count * (one.size / one.gm_path.rate if one.gm_path else one.cycles) for one, count in costs)


class _Core:
    """One core's pipes, and its share of the links to memory."""

    def __init__(self, chip: Chip, cores: int) -> None:
        self.chip, self.cores = chip, cores
        self.hbm = Channel(constants.hbm_bytes_per_us(chip) / chip.clock_mhz / cores)
        self.l2_read = Channel(chip.rates.l2_read * chip.ai_cores / cores)
        self.l2_write = Channel(chip.rates.l2_write * chip.ai_cores / cores)
        self.busy: dict[str, float] = defaultdict(float)
        self.moved: dict[str, int] = defaultdict(int)
        self._cache = Cache(chip.l2_size)
        self._hazards = Hazards()
        self._cost = cache(lambda form: cost(form, chip))
        self._packets = cache(packets)
        self._sharers: dict[Buffer, float] = {}
        self._read_back: set[Buffer] = set()
        self._from_others: dict[str, np.ndarray] = {}  # packets of workspaces that other cores fill before a barrier

    def survey(self, instructions: Iterable[Instruction], sizes: Mapping[str, int], cached: Collection[str]) -> None:
        """Find how many cores share each byte of a tensor: if each of 24 touches half of it, 12 do."""
        accesses: dict[Buffer, set[tuple[ResolvedCall, int, int]]] = defaultdict(set)
        for form, addresses, _ in instructions:
            if (index := self._cost(form).gm_operand) is not None:
                accesses[form.call.operands[index].buffer].add((form, index, addresses[index]))
        for tensor, found in accesses.items():
            end = max(address + form.patterns[index].end for form, index, address in found)
            touched, written = np.zeros((2, math.ceil(end / PACKET_BYTES)), bool)
            for form, index, address in found:
                first, misalignment = divmod(address, PACKET_BYTES)
                reached = self._packets(form.patterns[index], misalignment).distinct + first
                touched[reached] = True
                written[reached] |= form.call.operands[index].writes
            share = touched.sum() * PACKET_BYTES / sizes.get(tensor.name, tensor.size)
            sharers = 1.0 if tensor.is_workspace else min(max(1.0, self.cores * float(share)), self.cores)
            self._sharers[tensor] = sharers
            if tensor.is_workspace and (foreign := np.flatnonzero(touched & ~written)).size:
                self._from_others[tensor.name] = foreign
                sharers = min(self.cores, touched.sum() / max(1, written.sum()))
            self._cache.add(tensor.name, touched.size, PACKET_BYTES * self.cores / sharers)
            if tensor.name in cached:
                self._cache.touch(tensor.name, np.flatnonzero(touched))
            if len({index for _, index, _ in found}) == 2:
                self._read_back.add(tensor)

    def run(self, instructions: Iterable[Instruction], overlap: bool) -> list[Event]:
        events = []
        free: dict[str, float] = defaultdict(float)  # by pipe
        known: dict[tuple[ResolvedCall, tuple[int, ...]], list[Use]] = {}
        issued = latest = 0.0
        side = None
        for form, addresses, _ in instructions:
            one = self._cost(form)
            pipe, cycles = one.pipe, one.cycles
            if not overlap and side != (side := pipe.split()[0]):
                issued = latest
            if form.call.name in BARRIERS:
                issued = max(issued, latest)
                for name, foreign in self._from_others.items():
                    self._cache.touch(name, foreign)
            uses = known.get((form, addresses))
            if uses is None:
                uses = known[form, addresses] = self._uses(form, addresses)
            start = max(issued, free[pipe], *[other.done for use in uses for other in use.conflicts])
            if one.gm_operand is None:
                end = start + cycles
            else:
                cycles, end = self._transfer(form, one, addresses[one.gm_operand], start)
            done = end + one.latency
            for use in uses:
                use.done = max(use.done, done)
            if one.holds_issue:
                issued = done
            free[pipe], latest = end, max(latest, end)
            self.busy[pipe] += cycles
            if one.route:
                self.moved[one.route] += one.size
            events.append(Event(pipe, start, end, form))
        return events

    def _uses(self, form: ResolvedCall, addresses: tuple[int, ...]) -> list[Use]:
        uses = []
        for operand, address, pattern in zip(form.call.operands, addresses, form.patterns, strict=True):
            buffer = operand.buffer
            if buffer.scope != "GM" or buffer in self._read_back:
                memory = buffer if buffer.scope == "GM" else (buffer.scope, form.subblock)
                uses.append(self._hazards.use(memory, address + pattern.start, address + pattern.end, operand.writes))
        return uses

    def _transfer(self, form: ResolvedCall, one: Cost, address: int, start: float) -> tuple[float, float]:
        """The cycles that a copy to or from GM would take alone, and when it really ends."""
        assert one.gm_operand is not None and one.gm_path is not None
        operand, path = form.call.operands[one.gm_operand], one.gm_path
        first, misalignment = divmod(address, PACKET_BYTES)
        distinct, requests = self._packets(form.patterns[one.gm_operand], misalignment)
        size = requests * PACKET_BYTES
        # A store costs HBM too, unless the packet is already waiting to be written back.
        missed_packets = self._cache.touch(operand.buffer.name, distinct + first, operand.writes)
        missed = missed_packets * PACKET_BYTES / self._sharers[operand.buffer]
        cycles = max(path.least, path.start + (size - missed) / path.rate + missed / (path.miss_rate or path.rate))
        l2 = self.l2_write if operand.writes else self.l2_read
        return cycles, max(start + cycles, l2.book(start, size), self.hbm.book(start, missed))
