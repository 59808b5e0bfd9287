"""The schedule for CANN's Norm pattern: reductions over the same axes, which may be broadcast back over them.

A task takes a tile at a time and sweeps its reduced axes once for each round of reductions and once more for the
outputs, so only the first sweep reads main memory. Vectors lie along the last axis. A tile has one or more slots, each
with its own totals:

    last axis reduced, rows contiguous     one slot, a row; its lanes are added up at the end
    last axis a reduced block of 16        a slot for each of several neighbouring rows (NC1HWC0, FRACTAL_NZ)
    last axis kept                         a slot for each vector of 16 neighbouring rows
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from tbe_ops.backends.cpu.codegen import vector
from tbe_ops.backends.cpu.codegen.alignment import Alignment, bind, reduced_axes
from tbe_ops.backends.cpu.codegen.builder import (
    LANES,
    Buffer,
    Expr,
    ceil_div,
    choose,
    clamp,
    div,
    maximum,
    minimum,
    mod,
)
from tbe_ops.backends.cpu.codegen.evaluator import Evaluator, Prefetcher
from tbe_ops.backends.cpu.codegen.frame import Frame, Plan, TaskFrame, product
from tbe_ops.backends.cpu.codegen.graph import (
    Graph,
    Tensor,
    TensorKey,
    combiner,
    element_type,
    key,
    nearest_reductions,
    term,
)
from tbe_ops.backends.cpu.codegen.index import Index
from tbe_ops.backends.cpu.codegen.norm_sweeps import NormSweeps

_UNROLL = 4  # vectors between two additions to a running sum, which hides the adder's latency
_BLOCK = 256  # vectors summed on their own before they join the total, which bounds the rounding error
_MAX_SLOTS = 64
_TILE_VECTORS = 4096  # 256 KiB, to stay in L2
_SHORT_TILE_VECTORS = 384  # 24 KiB, to stay in L1
_STAGED_VECTORS = 512 * 1024  # 32 MiB for all threads; a larger tile is read from memory in each sweep


class NormSchedule:
    @classmethod
    def accepting(cls, graph: Graph) -> "NormSchedule | None":
        """Aligned graphs whose reductions all run over the same axes, with outputs of the full or the reduced shape."""
        alignment = Alignment.of_reductions(graph)
        if alignment is None:
            return None
        reduced, *others = {tuple(reduced_axes(reduction)) for reduction in graph.reductions}
        if others or not all(alignment.place_output(output, [], reduced) for output in graph.outputs):
            return None
        return cls(NormSweeps(alignment, list(reduced), graph.reductions, graph.outputs))

    def __init__(self, norm: NormSweeps) -> None:
        self._norm = norm

    def plan(self, frame: Frame) -> Plan:
        tiling = NormTiling.of(self._norm, frame)
        return Plan(tiling.tasks, local_floats=tiling.local_floats)

    def run(self, frame: TaskFrame) -> None:
        tiling = NormTiling.of(self._norm, frame)
        share = frame.share(product(tiling.grid), tiling.tasks)
        for staged in frame.b.branches(tiling.is_staged):
            with frame.writing(self._norm.full_outputs), frame.b.walk(tiling.grid, *share) as tile:
                NormTile(self._norm, frame, tiling, tile, staged).normalise()


@dataclass(frozen=True)
class NormTiling:
    grid: list[Expr]  # tiles along each kept axis
    slots: Expr
    plane: Expr  # vectors in a tile
    is_staged: Expr
    local_floats: Expr
    tasks: Expr

    @staticmethod
    def of(norm: NormSweeps, frame: Frame) -> "NormTiling":
        b, shape = frame.b, [frame.size(size) for size in norm.shape]
        vectors = [b.let(ceil_div(size, norm.stride(axis))) for axis, size in enumerate(shape)]
        per_slot = b.let(product([vectors[axis] for axis in norm.reduced]))
        slots: Expr = 1
        if norm.slot_axis is not None:
            room = _SHORT_TILE_VECTORS if norm.has_short_rows else _TILE_VECTORS
            divisor = maximum(per_slot, 1) if norm.row_outputs else per_slot  # only those outlast an empty row
            slots = b.let(minimum(clamp(div(room, divisor), 4, _MAX_SLOTS), vectors[norm.slot_axis]))
            vectors[norm.slot_axis] = b.let(ceil_div(vectors[norm.slot_axis], slots))
        grid = [vectors[axis] for axis in norm.kept] or [1]
        copies = len(norm.staged)
        is_staged = copies > 0 and per_slot * slots * copies * frame.threads <= _STAGED_VECTORS
        plane = per_slot * slots
        local_floats = choose(is_staged, plane * copies * LANES, 0)
        return NormTiling(grid, slots, plane, is_staged, local_floats, frame.tasks_for(product(grid), product(shape)))


@dataclass(frozen=True)
class TilePosition:
    """One vector of a tile."""

    coordinates: list[Expr]
    count: Expr  # lanes that lie within the tensor
    staged_at: Expr

    def indices(self, shifted_axis: int | None = None, shift: Expr = 0) -> list[Index]:
        *outer, last = (value + shift if axis == shifted_axis else value for axis, value in enumerate(self.coordinates))
        return [*map(Index.of, outer), Index.ramp(last)]


Visitor = Callable[[TilePosition, Evaluator], None]


class NormTile:
    def __init__(self, norm: NormSweeps, frame: TaskFrame, tiling: NormTiling, tile: list[Expr], staged: bool):
        self._norm, self._frame, self._b, self._tiling, self._staged = norm, frame, frame.b, tiling, staged
        self._shape = [frame.size(size) for size in norm.shape]
        self._origin = dict(zip(norm.kept, tile, strict=False))
        self._span = tiling.slots * norm.stride(norm.slot_axis)  # along the slot axis
        if norm.slot_axis is not None:
            self._origin[norm.slot_axis] = self._b.let(self._origin[norm.slot_axis] * self._span)
        self._capacity = 1 if norm.slot_axis is None else _MAX_SLOTS
        self._known: dict[TensorKey, Buffer] = {}  # statistic -> its value for each slot
        self._sweeps_done = 0

    def normalise(self, also: Visitor | None = None) -> None:
        """`also` is called for each vector of the last sweep, before the outputs are written there."""
        for reductions in self._norm.sweeps:
            self._reduce(reductions)
            self._sweeps_done += 1
        if self._norm.last_read:
            for lines in self._blocks(whole=True):
                for slot, positions in lines:
                    self._write(slot, positions, also)
        if self._norm.row_outputs:
            for slot in self._each_slot():
                row = self._row(slot)
                evaluator = Evaluator(self._frame, row.count, self._statistics_of(slot))
                self._norm.alignment.write(self._frame, evaluator, self._norm.row_outputs, row.coordinates, row.count)

    def _reduce(self, reductions: list[Tensor]) -> None:
        b, kinds = self._b, list(map(combiner, reductions))
        cells = [(kind, b.variables(self._capacity), b.variables(self._capacity)) for kind in kinds]
        for slot in self._each_slot():
            for kind, totals, running in cells:
                b.assign(totals, slot, vector.neutral(kind))
                b.assign(running, slot, vector.neutral(kind))
        for groups in self._blocks():
            for slot, positions in groups:
                is_alone = len(positions) == 1
                group = [b.read(running, slot) if is_alone else None for _, _, running in cells]
                for position in positions:
                    indices, evaluator = position.indices(), self._evaluator(slot, position)
                    for tensor, sweep, at in self._copies(position):
                        if sweep == self._sweeps_done:
                            b.store(self._frame.local, at, evaluator.value(tensor, indices))
                    group = [
                        evaluator.combined(kind, so_far, term(reduction), bind(reduction, indices))
                        for reduction, kind, so_far in zip(reductions, kinds, group, strict=True)
                    ]
                for (kind, _, running), value in zip(cells, group, strict=True):
                    b.assign(running, slot, value if is_alone else vector.combine(kind, b.read(running, slot), value))
                self._prefetch(positions)
            for slot in self._each_slot():
                for kind, totals, running in cells:
                    b.assign(totals, slot, vector.combine(kind, b.read(totals, slot), b.read(running, slot)))
                    b.assign(running, slot, vector.neutral(kind))
        self._known.update({key(each): totals for each, (_, totals, _) in zip(reductions, cells, strict=True)})
        self._derive_statistics(reductions)

    def _derive_statistics(self, reductions: list[Tensor]) -> None:
        """Everything that is computed once a row and that these reductions were the last to wait for."""
        b, norm = self._b, self._norm
        ready = [
            statistic
            for statistic in norm.statistics
            if key(statistic) not in self._known
            and all(key(tensor) in self._known for tensor in nearest_reductions([statistic]))
        ]
        values = {key(statistic): b.variables(self._capacity) for statistic in ready}
        for slot in self._each_slot():
            for reduction in reductions:
                total = b.read(self._known[key(reduction)], slot)
                if norm.last in norm.reduced:
                    total = vector.fold_lanes(b, total, combiner(reduction))
                b.assign(self._known[key(reduction)], slot, vector.rounded(b, total, element_type(reduction)))
            row = self._row(slot)
            evaluator = Evaluator(self._frame, row.count, self._statistics_of(slot))
            for statistic in ready:
                indices = norm.alignment.indices(statistic, row.coordinates)
                b.assign(values[key(statistic)], slot, evaluator.value(statistic, indices))
        self._known.update(values)

    def _row(self, slot: Expr) -> TilePosition:
        """Where a slot's statistics lie."""
        norm, coordinates = self._norm, [self._origin.get(axis, 0) for axis in range(len(self._shape))]
        if norm.slot_axis is not None:
            coordinates[norm.slot_axis] += slot * norm.stride(norm.slot_axis)
        count = minimum(self._shape[-1] - coordinates[-1], LANES) if norm.last in norm.kept else 1
        return TilePosition(coordinates, count, 0)

    def _write(self, slot: Expr, positions: list[TilePosition], also: Visitor | None) -> None:
        # Two 16-bit vectors fill a cache line, which a streaming store should finish before it turns to another.
        for first in range(0, len(positions), 2):
            pair = [(position, self._evaluator(slot, position)) for position in positions[first : first + 2]]
            # Every output is computed before one is written, since it may be an input.
            results = [
                (output, position, evaluator.stored(output, position.indices()))
                for output in self._norm.full_outputs
                for position, evaluator in pair
            ]
            if also:
                for position, evaluator in pair:
                    also(position, evaluator)
            for output, position, stored in results:
                self._frame.write(output, position.coordinates, stored, position.count)
        self._prefetch(positions)

    def _prefetch(self, positions: list[TilePosition]) -> None:
        norm = self._norm
        if norm.slot_axis is not None and norm.has_short_rows:
            # The next tile is read while this one is written.
            is_writing = self._sweeps_done == len(norm.sweeps)
            axis, ahead, chosen = norm.slot_axis, self._span, positions if is_writing else []
        elif len(positions) < _UNROLL:
            return
        elif norm.is_scattered:
            # The first sweep fetches only its own next group.
            axis, ahead, chosen = norm.swept[-1], _UNROLL, [] if self._sweeps_done else positions
        elif self._sweeps_done and norm.kept:
            # Only the first sweep would touch memory, so the later ones share the work of fetching the next row.
            axis, ahead, chosen = norm.kept[-1], 1, positions[self._sweeps_done - 1 :: len(norm.sweeps)]
        else:
            return
        for position in chosen:
            for tensor in norm.fetched:
                Prefetcher(self._frame).value(tensor, position.indices(axis, ahead))

    def _copies(self, position: TilePosition) -> Iterator[tuple[Tensor, int, Expr]]:
        """Each staged tensor, the sweep that stores it, and where."""
        for plane, (tensor, sweep) in enumerate(self._norm.staged.values() if self._staged else []):
            yield tensor, sweep, position.staged_at + plane * LANES * self._tiling.plane

    def _evaluator(self, slot: Expr, position: TilePosition) -> Evaluator:
        given = self._statistics_of(slot)
        for tensor, sweep, at in self._copies(position):
            if sweep < self._sweeps_done:
                given[key(tensor)] = partial(self._b.load, self._frame.local, at)
        return Evaluator(self._frame, position.count, given)

    def _statistics_of(self, slot: Expr) -> dict[TensorKey, Callable[[], Expr]]:
        return {tensor: partial(self._b.read, values, slot) for tensor, values in self._known.items()}

    # The generators below open loops and yield inside them: the caller's `for` body becomes the loop's body.

    def _blocks(self, whole: bool = False) -> Iterator[Iterator[tuple[Expr, list[TilePosition]]]]:
        """The reduced axes in blocks, or `whole`; each is a series of groups of vectors that belong to one slot."""
        b = self._b
        *outer_axes, axis = self._norm.swept
        with ExitStack() as loops:
            fixed = {outer: loops.enter_context(b.loop(0, self._shape[outer])) for outer in outer_axes}
            begin, end = 0, self._shape[axis]
            if not whole:
                length = _BLOCK * self._norm.stride(axis)
                begin = loops.enter_context(b.loop(0, end, length))
                end = b.let(minimum(begin + length, end))
            yield self._groups(fixed, axis, begin, end)

    def _groups(
        self, fixed: dict[int, Expr], axis: int, begin: Expr, end: Expr
    ) -> Iterator[tuple[Expr, list[TilePosition]]]:
        b, stride = self._b, self._norm.stride(axis)
        is_outsized = self._norm.staged and not self._staged  # too rare to be worth the compile time
        writes_slots = self._norm.slot_axis is not None and self._sweeps_done == len(self._norm.sweeps)
        if not (is_outsized or writes_slots):  # stores do best in one stream
            rest = b.let(end - mod(end - begin, _UNROLL * stride))
            with b.loop(begin, rest, _UNROLL * stride) as start:
                starts = [b.let(start + step * stride) for step in range(_UNROLL)]
                yield from self._across_slots([{**fixed, axis: start} for start in starts], LANES)
            begin = rest
        for start, count in self._steps(axis, begin, end):
            yield from self._across_slots([{**fixed, axis: start}], count)

    def _across_slots(self, swept: list[dict[int, Expr]], count: Expr) -> Iterator[tuple[Expr, list[TilePosition]]]:
        axis = self._norm.slot_axis
        if axis is None:
            yield 0, [self._position(coordinates, 0, count) for coordinates in swept]
            return
        for start, slot_count in self._steps(axis, 0, self._extent_along_slots()):
            slot = self._b.let(div(start, self._norm.stride(axis)))
            at = {axis: self._b.let(self._origin[axis] + start)}
            yield slot, [self._position({**coordinates, **at}, slot, slot_count) for coordinates in swept]

    def _each_slot(self) -> Iterator[Expr]:
        with self._b.loop(0, ceil_div(self._extent_along_slots(), self._norm.stride(self._norm.slot_axis))) as slot:
            yield slot

    def _steps(self, axis: int, begin: Expr, end: Expr) -> Iterator[tuple[Expr, Expr]]:
        if axis == self._norm.last:
            yield from self._b.vectors(begin, end)
        else:
            with self._b.loop(begin, end) as index:
                yield index, LANES

    def _extent_along_slots(self) -> Expr:
        axis = self._norm.slot_axis
        if axis is None:
            return 1
        if isinstance(self._span, int) and self._shape[axis] is self._span:
            return self._span
        return self._b.let(minimum(self._span, self._shape[axis] - self._origin[axis]))

    def _position(self, coordinates: dict[int, Expr], slot: Expr, count: Expr) -> TilePosition:
        coordinates = {self._norm.last: 0, **self._origin, **coordinates}
        staged_at: Expr = 0
        for axis in self._norm.swept:
            stride = self._norm.stride(axis)
            staged_at = staged_at * ceil_div(self._shape[axis], stride) + div(coordinates[axis], stride)
        in_order = [coordinates[axis] for axis in range(len(self._shape))]
        return TilePosition(in_order, count, (staged_at * self._tiling.slots + slot) * LANES)
