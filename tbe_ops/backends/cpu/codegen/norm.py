"""The schedule for CANN's Norm pattern: sums over the same axes, broadcast back over them.

A task takes a tile at a time and sweeps its reduced axes once for each sum and once more for the outputs, so only the
first sweep reads main memory. Vectors lie along the last axis. A tile has one or more slots, each with its own sums:

    last axis reduced, rows contiguous     one slot, a row; its lanes are added up at the end
    last axis a reduced block of 16        a slot for each of several neighbouring rows (NC1HWC0, FRACTAL_NZ)
    last axis kept                         a slot for each vector of 16 neighbouring rows
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from tbe_ops.backends.cpu.codegen import vector
from tbe_ops.backends.cpu.codegen.builder import LANES, Expr, ceil_div, choose, clamp, div, minimum, mod, splat
from tbe_ops.backends.cpu.codegen.evaluator import Evaluator, Prefetcher
from tbe_ops.backends.cpu.codegen.frame import Frame, Plan, TaskFrame, product
from tbe_ops.backends.cpu.codegen.graph import Graph, Tensor, is_placeholder, is_reduction, producers, upstream
from tbe_ops.backends.cpu.codegen.index import Index
from tbe_ops.emulator.apache_tvm import tirx

_UNROLL = 4  # vectors between two additions to a running sum, which hides the adder's latency
_BLOCK = 256  # vectors summed on their own before they join the total, which bounds the rounding error
_MAX_SLOTS = 64
_TILE_VECTORS = 4096  # 256 KiB, to stay in L2
_SHORT_ROW_VECTORS = 64
_SHORT_TILE_VECTORS = 384  # 24 KiB, to stay in L1
_STAGED_VECTORS = 512 * 1024  # 32 MiB for all threads; a larger tile is read from memory in each sweep


class NormSchedule:
    def __init__(self, graph: Graph) -> None:
        self.outputs = graph.outputs
        self.reductions = graph.reductions
        self.statistics = _statistics(graph)
        shape = graph.outputs[0].shape
        self.last = len(shape) - 1
        self.reduced = _reduced_axes(self.reductions[0])
        self.kept = [axis for axis in range(len(shape)) if axis not in self.reduced]

        is_block = isinstance(shape[self.last], tirx.IntImm) and int(shape[self.last]) == LANES
        self.swept = self.reduced[:-1] if is_block and self.reduced[1:][-1:] == [self.last] else self.reduced
        self.slot_axis: int | None = None
        if self.last in self.kept:
            self.slot_axis = self.last
        elif self.last not in self.swept and self.last - 1 in self.kept:
            self.slot_axis = self.last - 1

        # A tile with slots lies in as many pieces as a row has vectors. Many pieces would evict each other.
        lengths = [(shape[axis], self.stride(axis)) for axis in self.reduced]
        self.has_short_rows = all(isinstance(size, tirx.IntImm) for size, _ in lengths) and (
            product([ceil_div(int(size), stride) for size, stride in lengths]) <= _SHORT_ROW_VECTORS
        )
        self.is_scattered = self.slot_axis is not None and not self.has_short_rows

        # The float32 value that all sweeps start from. A tile keeps a dense copy, unless x is as good as one.
        self.source = _common_source(graph)
        self.stages = self.is_scattered or not is_placeholder(self.source)

    def stride(self, axis: int | None) -> int:
        """How far one vector advances along `axis`."""
        return LANES if axis == self.last else 1

    def plan(self, frame: Frame) -> Plan:
        tiling = _Tiling.of(self, frame)
        return Plan(tiling.tasks, local_floats=choose(tiling.is_staged, tiling.vectors * LANES, 0))

    def run(self, frame: TaskFrame) -> None:
        tiling = _Tiling.of(self, frame)
        share = frame.share(product(tiling.grid), tiling.tasks)
        for staged in frame.b.branches(tiling.is_staged):
            with frame.writing(self.outputs), frame.b.walk(tiling.grid, *share) as tile:
                _Tile(self, frame, tiling, tile, staged).normalise()


@dataclass(frozen=True)
class _Tiling:
    grid: list[Expr]  # tiles along each kept axis
    slots: Expr
    vectors: Expr  # in a tile
    is_staged: Expr
    tasks: Expr

    @staticmethod
    def of(schedule: NormSchedule, frame: Frame) -> "_Tiling":
        b, shape = frame.b, frame.shape(schedule.outputs[0])
        vectors = [b.let(ceil_div(size, schedule.stride(axis))) for axis, size in enumerate(shape)]
        per_slot = b.let(product([vectors[axis] for axis in schedule.reduced]))
        slots: Expr = 1
        if schedule.slot_axis is not None:
            room = _SHORT_TILE_VECTORS if schedule.has_short_rows else _TILE_VECTORS
            slots = b.let(minimum(clamp(div(room, per_slot), 4, _MAX_SLOTS), vectors[schedule.slot_axis]))
            vectors[schedule.slot_axis] = b.let(ceil_div(vectors[schedule.slot_axis], slots))
        grid = [vectors[axis] for axis in schedule.kept] or [1]
        is_staged = schedule.stages and per_slot * slots * frame.threads <= _STAGED_VECTORS
        return _Tiling(grid, slots, per_slot * slots, is_staged, frame.tasks_for(product(grid), product(shape)))


@dataclass(frozen=True)
class _Position:
    """One vector of a tile."""

    coordinates: list[Expr]
    count: Expr  # lanes that lie within the tensor
    staged_at: Expr

    def indices(self, shifted_axis: int | None = None, shift: Expr = 0) -> list[Index]:
        *outer, last = (value + shift if axis == shifted_axis else value for axis, value in enumerate(self.coordinates))
        return [*map(Index.of, outer), Index.ramp(last)]


class _Tile:
    def __init__(self, schedule: NormSchedule, frame: TaskFrame, tiling: _Tiling, tile: list[Expr], staged: bool):
        self._schedule, self._frame, self._b, self._tiling, self._staged = schedule, frame, frame.b, tiling, staged
        self._shape = frame.shape(schedule.outputs[0])
        self._origin = dict(zip(schedule.kept, tile, strict=False))
        self._span = tiling.slots * schedule.stride(schedule.slot_axis)  # along the slot axis
        if schedule.slot_axis is not None:
            self._origin[schedule.slot_axis] = self._b.let(self._origin[schedule.slot_axis] * self._span)
        self._capacity = 1 if schedule.slot_axis is None else _MAX_SLOTS
        self._known: dict[Any, Any] = {}  # statistic -> its value for each slot
        self._sweeps_done = 0

    def normalise(self) -> None:
        for reduction in self._schedule.reductions:
            self._sum(reduction)
            self._sweeps_done += 1
        for lines in self._blocks(whole=True):
            for slot, positions in lines:
                self._write(slot, positions)

    def _sum(self, reduction: Tensor) -> None:
        b = self._b
        totals, running = b.variables(self._capacity), b.variables(self._capacity)
        for slot in self._each_slot():
            b.assign(totals, slot, splat(0.0))
            b.assign(running, slot, splat(0.0))
        term = reduction.op.body[0].source[0]
        for groups in self._blocks():
            for slot, positions in groups:
                group_sum = b.read(running, slot) if len(positions) == 1 else None
                for position in positions:
                    indices = position.indices()
                    evaluator = self._evaluator(slot, position)
                    if self._staged and not self._sweeps_done:
                        b.store(self._frame.local, position.staged_at, evaluator.value(self._schedule.source, indices))
                    group_sum = evaluator.plus(group_sum, term, _bind(reduction, indices))
                b.assign(running, slot, group_sum if len(positions) == 1 else b.read(running, slot) + group_sum)
                self._prefetch(positions)
            for slot in self._each_slot():
                b.assign(totals, slot, b.read(totals, slot) + b.read(running, slot))
                b.assign(running, slot, splat(0.0))
        self._derive_statistics(reduction, totals)

    def _derive_statistics(self, reduction: Tensor, totals: Any) -> None:
        """Everything that is computed once a row and that this sum was the last to wait for."""
        b, schedule = self._b, self._schedule
        self._known[reduction.op] = totals
        ready = [
            statistic
            for statistic in schedule.statistics
            if statistic.op not in self._known
            and all(tensor.op in self._known for tensor in upstream([statistic]) if is_reduction(tensor))
        ]
        values = {statistic.op: b.variables(self._capacity) for statistic in ready}
        for slot in self._each_slot():
            if schedule.last in schedule.reduced:
                b.assign(totals, slot, vector.sum_lanes(b, b.read(totals, slot)))
            evaluator = Evaluator(self._frame, given=self._statistics_of(slot))
            for statistic in ready:
                b.assign(values[statistic.op], slot, evaluator.value(statistic, [Index.of(0)] * len(statistic.shape)))
        self._known.update(values)

    def _write(self, slot: Expr, positions: list[_Position]) -> None:
        # Two 16-bit vectors fill a cache line, which a streaming store should finish before it turns to another.
        for first in range(0, len(positions), 2):
            pair = [(position, self._evaluator(slot, position)) for position in positions[first : first + 2]]
            # Every output is computed before one is written, since it may be an input.
            results = [
                (output, position, evaluator.stored(output, position.indices()))
                for output in self._schedule.outputs
                for position, evaluator in pair
            ]
            for output, position, stored in results:
                self._frame.write(output, position.coordinates, stored, position.count)
        self._prefetch(positions)

    def _prefetch(self, positions: list[_Position]) -> None:
        schedule = self._schedule
        if schedule.slot_axis is not None and schedule.has_short_rows:
            # The next tile is read while this one is written.
            is_writing = self._sweeps_done == len(schedule.reductions)
            axis, ahead, chosen = schedule.slot_axis, self._span, positions if is_writing else []
        elif len(positions) < _UNROLL:
            return
        elif schedule.is_scattered:
            # The first sweep fetches only its own next group.
            axis, ahead, chosen = schedule.swept[-1], _UNROLL, [] if self._sweeps_done else positions
        elif self._sweeps_done and schedule.kept:
            # Only the first sweep would touch memory, so the later ones share the work of fetching the next row.
            axis, ahead, chosen = schedule.kept[-1], 1, positions[self._sweeps_done - 1 :: len(schedule.reductions)]
        else:
            return
        for position in chosen:
            Prefetcher(self._frame).value(schedule.source, position.indices(axis, ahead))

    def _evaluator(self, slot: Expr, position: _Position) -> Evaluator:
        given = self._statistics_of(slot)
        if self._staged and self._sweeps_done:
            given[self._schedule.source.op] = partial(self._b.load, self._frame.local, position.staged_at)
        return Evaluator(self._frame, position.count, given)

    def _statistics_of(self, slot: Expr) -> dict[Any, Callable[[], Expr]]:
        return {op: partial(self._b.read, values, slot) for op, values in self._known.items()}

    # The generators below open loops and yield inside them: the caller's `for` body becomes the loop's body.

    def _blocks(self, whole: bool = False) -> Iterator[Iterator[tuple[Expr, list[_Position]]]]:
        """The reduced axes in blocks, or `whole`; each is a series of groups of vectors that belong to one slot."""
        b = self._b
        *outer_axes, axis = self._schedule.swept
        with ExitStack() as loops:
            fixed = {outer: loops.enter_context(b.loop(0, self._shape[outer])) for outer in outer_axes}
            begin, end = 0, self._shape[axis]
            if not whole:
                length = _BLOCK * self._schedule.stride(axis)
                begin = loops.enter_context(b.loop(0, end, length))
                end = b.let(minimum(begin + length, end))
            yield self._groups(fixed, axis, begin, end)

    def _groups(
        self, fixed: dict[int, Expr], axis: int, begin: Expr, end: Expr
    ) -> Iterator[tuple[Expr, list[_Position]]]:
        b, stride = self._b, self._schedule.stride(axis)
        is_outsized = self._schedule.stages and not self._staged  # too rare to be worth the compile time
        writes_slots = self._schedule.slot_axis is not None and self._sweeps_done == len(self._schedule.reductions)
        if not (is_outsized or writes_slots):  # stores do best in one stream
            rest = b.let(end - mod(end - begin, _UNROLL * stride))
            with b.loop(begin, rest, _UNROLL * stride) as start:
                starts = [b.let(start + step * stride) for step in range(_UNROLL)]
                yield from self._across_slots([{**fixed, axis: start} for start in starts], LANES)
            begin = rest
        for start, count in self._steps(axis, begin, end):
            yield from self._across_slots([{**fixed, axis: start}], count)

    def _across_slots(self, swept: list[dict[int, Expr]], count: Expr) -> Iterator[tuple[Expr, list[_Position]]]:
        axis = self._schedule.slot_axis
        if axis is None:
            yield 0, [self._position(coordinates, 0, count) for coordinates in swept]
            return
        for start, slot_count in self._steps(axis, 0, self._extent_along_slots()):
            slot = self._b.let(div(start, self._schedule.stride(axis)))
            at = {axis: self._b.let(self._origin[axis] + start)}
            yield slot, [self._position({**coordinates, **at}, slot, slot_count) for coordinates in swept]

    def _each_slot(self) -> Iterator[Expr]:
        with self._b.loop(
            0, ceil_div(self._extent_along_slots(), self._schedule.stride(self._schedule.slot_axis))
        ) as slot:
            yield slot

    def _steps(self, axis: int, begin: Expr, end: Expr) -> Iterator[tuple[Expr, Expr]]:
        if axis == self._schedule.last:
            yield from self._b.vectors(begin, end)
        else:
            with self._b.loop(begin, end) as index:
                yield index, LANES

    def _extent_along_slots(self) -> Expr:
        axis = self._schedule.slot_axis
        if axis is None:
            return 1
        if isinstance(self._span, int) and self._shape[axis] is self._span:
            return self._span
        return self._b.let(minimum(self._span, self._shape[axis] - self._origin[axis]))

    def _position(self, coordinates: dict[int, Expr], slot: Expr, count: Expr) -> _Position:
        coordinates = {self._schedule.last: 0, **self._origin, **coordinates}
        staged_at: Expr = 0
        for axis in self._schedule.swept:
            stride = self._schedule.stride(axis)
            staged_at = staged_at * ceil_div(self._shape[axis], stride) + div(coordinates[axis], stride)
        in_order = [coordinates[axis] for axis in range(len(self._shape))]
        return _Position(in_order, count, (staged_at * self._tiling.slots + slot) * LANES)


def _summed_indices(reduction: Tensor) -> list[Expr]:
    """The indices with which a sum reads its operand."""
    term = reduction.op.body[0].source[0]
    while not hasattr(term, "args"):
        term = term.a  # a mean scales the operand
    return list(term.args[1:])


def _reduced_axes(reduction: Tensor) -> list[int]:
    summed = {axis.var for axis in reduction.op.reduce_axis}
    return [axis for axis, index in enumerate(_summed_indices(reduction)) if index in summed]


def _bind(reduction: Tensor, indices: list[Index]) -> dict[Any, Index]:
    return dict(zip(_summed_indices(reduction), indices, strict=True))


def _statistics(graph: Graph) -> list[Tensor]:
    """The tensors with one value a row that a full-size tensor reads."""
    row_shape = str(graph.reductions[0].shape)
    per_row: set[Any] = set()
    read = []
    for tensor in upstream(graph.outputs):
        operands = [producer for producer in producers(tensor) if producer.op in per_row]
        if is_reduction(tensor) or (operands and str(tensor.shape) == row_shape):
            per_row.add(tensor.op)
        else:
            read.extend(operands)
    return list({tensor.op: tensor for tensor in read}.values())


def _common_source(graph: Graph) -> Tensor:
    """The last tensor before the first sum that the first output also reads, other than through a sum."""
    direct = {tensor.op for tensor in upstream(graph.outputs[:1], stop=is_reduction)}
    return [tensor for tensor in upstream(producers(graph.reductions[0])) if tensor.op in direct][-1]
