"""One Cube product in TIK, whose left factor a stage in front computes: activation(x), or activation(gate) · up.

Each core has a range of rows and, when rows are few, a range of columns. It takes its rows a panel at a time. The
stage runs once for a panel, which is then multiplied by each tile of columns, a chunk of K at a time.

    panel in L1 (310P, 910)      x → UB → L1 → L0A       a K that is too long for L1 is taken a segment at a time
    panel in a ring (910B, A3)   x → UB → GM → L1 → L0A  the ring has two slots a core

The leading tiles of a panel, as many as L0C holds, follow the stage chunk by chunk. With a ring only the first panel
needs that: each later one is computed while the one before it is multiplied. With both Vector cores, cores that
have the same rows may instead share one ring: each computes a part of every panel, and they meet at a barrier.
"""

from __future__ import annotations

from typing import Iterator, NamedTuple

from tbe import tik
from tbe.common import platform

from ..idioms.program import ITEM_BYTES, Integer, Program, Tensor, ceil_div, round_up
from ..idioms.rows import copy_bursts
from .cube_stages import FRACTAL, Cube, Place, Span, Weight, drain
from .tiling import (
    CHUNK_DEPTH,
    MAX_TILE_COLUMNS,
    SIDE,
    Problem,
    Tiles,
    accumulator_count,
    host_tiling,
    segment_count,
    segment_depth,
)
from .vector_stages import Epilogue, Prologue, VectorCores, tile_dtype

# Should CANN let Cube and Vector only take turns, each turn drains the pipes, so tiles change sides in batches. With
# fewer tiles than this, it matters more that the stage's loads are spread evenly between the weight's.
TILES_TO_BATCH = 12
MOST_SHARES = 4  # in which the next panel is computed, so that it is ready well before its turn
RELAY_BYTES = 2**20  # of each core, at most


class Memory(NamedTuple):
    """The kernel's tensors in GM. Each core has an equal part of a workspace."""

    inputs: list[Tensor]  # of the stage in front
    w: Tensor
    bias: Tensor | None
    y: Tensor
    ring: list[Tensor]
    relay: list[Tensor]  # on split cores, takes finished tiles from the Cube core to the Vector cores
    partial: list[Tensor]  # a panel's sums over the segments so far, if there are several


def build_kernel(problem: Problem, tiles: Tiles, kernel_name: str) -> None:
    known_shapes = None if -1 in problem.x_shape else [problem.x_shape]
    tiling = host_tiling(problem, tiles)
    may_share = any(row[-1] > 1 for row in ([tiling.flowtable(known_shapes)] if known_shapes else tiling.table))
    program = Program(tiling, known_shapes, has_ub=not problem.is_split)

    def workspaces(name: str, dtype: str, width: int, count: int) -> list[Tensor]:
        length = platform.get_soc_spec("CORE_NUM") * tiles.panel_rows * width
        return [program.workspace(f"{name}_{index}", dtype, length) for index in range(count)]

    relay_width = _batch(problem, tiles) * tiles.tile_columns
    partial_width = ceil_div(problem.columns, tiles.tile_columns) * MAX_TILE_COLUMNS
    memory = Memory(
        inputs=[program.argument(name, "float16") for name in problem.inputs],
        w=program.argument("w", "float16"),
        bias=program.argument("bias", problem.bias_dtype) if problem.bias_dtype else None,
        y=program.argument("y", problem.out_dtype),
        ring=workspaces("ring", "float16", round_up(problem.depth, SIDE), 2 if tiles.uses_ring else 0),
        relay=workspaces("relay", tile_dtype(problem, tiles), relay_width, 1 if problem.is_split else 0),
        partial=workspaces("partial", "float32", partial_width, 1 if segment_count(problem, tiles) > 1 else 0),
    )
    with program.on_each_core() as core:
        Core(program, problem, tiles, memory, core).run(may_share)
    inputs = [tensor for tensor in (*memory.inputs, memory.w, memory.bias) if tensor is not None]
    program.build(kernel_name, inputs, [memory.y])


def _batch(problem: Problem, tiles: Tiles) -> int:
    """How many tiles the relay holds. It is even or all of them, so that a tile keeps its accumulator."""
    tile_bytes = tiles.panel_rows * tiles.tile_columns * ITEM_BYTES[tile_dtype(problem, tiles)]
    return min(ceil_div(problem.columns, tiles.tile_columns), RELAY_BYTES // tile_bytes // 2 * 2)


class Division:
    """A span cut into nearly equal parts of whole fractals."""

    def __init__(self, program: Program, whole: Span, count: Integer) -> None:
        self._program, self._whole, self.count = program, whole, program.let(count)

    def part(self, index: Integer) -> Span:
        """The longer parts come first."""
        program, whole = self._program, self._whole
        first, end = (program.let(ceil_div(whole.fractals * at, self.count) * SIDE) for at in (index, index + 1))
        return Span(program.let(whole.start + first), program.minimum(end - first, whole.length - first))


class Core:
    def __init__(self, program: Program, problem: Problem, tiles: Tiles, memory: Memory, core: Integer) -> None:
        self._program, self._problem, self._tiles = program, problem, tiles
        (all_rows,), (_, row_parts, column_parts, self._sharers) = program.sizes, program.choices
        row_ranges = Division(program, Span(0, all_rows), row_parts)
        rows = row_ranges.part(core // column_parts)
        self._most_panels = ceil_div(row_ranges.part(0).length, tiles.panel_rows)  # of any core
        columns = Division(program, Span(0, problem.columns), column_parts).part(core % column_parts)
        self._panels = Division(program, rows, ceil_div(rows.length, tiles.panel_rows))
        self._column_tiles = Division(program, columns, ceil_div(columns.length, tiles.tile_columns))
        self._segment_count, self._segment_depth = segment_count(problem, tiles), segment_depth(problem, tiles)

        vectors = VectorCores(program, problem.vector_cores)
        self._prologue = Prologue(program, problem, tiles, vectors, memory.inputs)
        self._weight = Weight(program, problem, tiles, memory.w)
        self._cube = Cube(program, problem, tiles, self._weight.strip_pitch)
        scratch = self._prologue.activation.buffers
        self._epilogue = Epilogue(program, problem, tiles, vectors, memory.bias, memory.y, scratch)

        def buffers(name: str, dtype: str, length: int, scope: str, count: int = 2) -> list[Tensor]:
            return [program.buffer(f"{name}_{side}", dtype, length, scope) for side in range(count)]

        def parts(workspaces: list[Tensor], owner: Integer) -> list[Place]:
            return [Place(each, owner * (each.shape[0] // platform.get_soc_spec("CORE_NUM"))) for each in workspaces]

        self._share = program.let(core % self._sharers)
        self._slots = parts(memory.ring, program.let(core - self._share))
        self._relay, self._partial = parts(memory.relay, core), parts(memory.partial, core)
        self._direct_rows = 0 if problem.bias_dtype or problem.columns % SIDE else 1  # of a panel that needs no relay
        tile_length = tiles.panel_rows * tiles.tile_columns
        self._sums = buffers("sums", "float32", tile_length, tik.scope_cc, accumulator_count(tiles))
        self._right = buffers("w_chunk", "float16", CHUNK_DEPTH * tiles.tile_columns, tik.scope_cbuf)
        if tiles.uses_ring:
            self._left = buffers("panel_chunk", "float16", tiles.panel_rows * CHUNK_DEPTH, tik.scope_cbuf)
        else:
            self._left = buffers("panel", "float16", tiles.panel_rows * self._segment_depth, tik.scope_cbuf, count=1)

    def run(self, may_share: bool) -> None:
        if self._tiles.uses_ring:
            self._run_through_ring(may_share)
        else:
            self._run_in_l1()

    def _run_in_l1(self) -> None:
        """With two accumulators a tile leaves piece by piece during the next, so that the weight never waits long."""
        program, home, tiles = self._program, Place(self._left[0], 0), self._column_tiles
        lag = len(self._sums) - 1
        with program.loop(0, self._panels.count) as index, program.loop(0, self._segment_count) as segment:
            panel = self._panels.part(index)
            self._lead(panel, home, segment)
            for number, place in program.in_turn(tiles.count + lag, range(len(self._sums))):
                finished, gone = (self._sums[place - lag], number - lag, panel, segment), program.let(0)
                with program.tik.if_scope(tik.all(number > lag, number < tiles.count)):
                    tile = tiles.part(number)
                    for chunk, offset, side in self._chunks(segment, place):
                        self._multiply(self._sums[place], self._at(home, offset), side, panel, chunk, tile, offset == 0)
                        if lag:
                            self._finish(*finished, Span(gone, SIDE))
                            gone.set_as(gone + SIDE)
                with program.tik.if_scope(number >= lag):
                    self._finish(*finished, Span(gone, panel.length))

    def _finish(self, sums: Tensor, number: Integer, panel: Span, segment: Integer, rows: Span) -> None:
        """Take some rows of the tile with this number out of L0C."""
        partial = None
        for tensor, start in self._partial:
            partial = Place(tensor, start + number * (self._tiles.panel_rows * MAX_TILE_COLUMNS))
        self._epilogue.run(Place(sums, 0), panel, self._column_tiles.part(number), rows, segment, partial)

    def _run_through_ring(self, may_share: bool) -> None:
        program, panels = self._program, self._panels
        with program.tik.if_scope(panels.count > 0):
            with program.tik.if_scope(self._sharers == 1):
                self._lead(panels.part(0), self._slots[0], 0)
            if may_share:
                with program.tik.else_scope():
                    self._compute_share(panels.part(0), self._slots[0], 0, 1)
        for index, (slot, next_slot) in program.in_turn(self._most_panels, [self._slots, self._slots[::-1]]):
            if may_share:  # past it, this slot is full and nobody reads the next. Every core passes it equally often
                with program.tik.if_scope(self._sharers > 1):
                    program.tik.block_barrier_all()
            with program.tik.if_scope(index < panels.count):
                self._run_panel(index, slot, next_slot)

    def _run_panel(self, index: Integer, slot: Place, next_slot: Place) -> None:
        """Multiply the panel in one slot of the ring, and meanwhile fill the other."""
        program, panel, tile_count = self._program, self._panels.part(index), self._column_tiles.count
        batch = program.let(_batch(self._problem, self._tiles))
        with program.tik.if_scope(tile_count < TILES_TO_BATCH):
            batch.set_as(len(self._sums))
        batches = program.let(ceil_div(tile_count, batch))
        shares = program.minimum(batches, MOST_SHARES)
        with program.loop(0, batches) as batch_index:
            first = program.let(batch_index * batch)
            count = program.minimum(tile_count - first, batch)
            for number, place in program.in_turn(count, range(len(self._sums))):
                tile = self._column_tiles.part(first + number)
                with program.tik.if_scope(tik.any(index > 0, self._sharers > 1, first + number >= len(self._sums))):
                    for chunk, offset, side in self._chunks(0, place):
                        left = self._in_l1(self._at(slot, offset), side, panel, chunk)
                        self._multiply(self._sums[place], left, side, panel, chunk, tile, offset == 0)
                self._empty(self._sums[place], number, panel, tile)
            # The Vector unit works in order. This share comes first, so that it does not wait for the tiles.
            with program.tik.if_scope(tik.all(index + 1 < self._panels.count, batch_index < shares)):
                self._compute_share(self._panels.part(index + 1), next_slot, batch_index, shares)
            if self._relay:
                with program.tik.if_scope(panel.length != self._direct_rows), program.loop(0, count) as number:
                    self._epilogue.run(self._relayed(number), panel, self._column_tiles.part(first + number))

    def _lead(self, panel: Span, home: Place, segment: Integer) -> None:
        """Compute the panel, and from it a tile in each accumulator."""
        program, tiles = self._program, self._column_tiles
        has_two = program.minimum(tiles.count, len(self._sums)) - 1
        half_rows = program.let(round_up(ceil_div(panel.length, 2), self._prologue.piece_rows))
        for chunk, offset, side in self._chunks(segment):
            target = self._at(home, offset)
            # Where one pipe loads both, the stage would run dry behind two loads of the weight. So they alternate.
            with program.loop(0, 2) as half:
                top = program.minimum(half * half_rows, panel.length)
                rows = Span(panel.start + top, program.minimum(panel.length - top, half_rows))
                self._prologue.run(rows, chunk, Place(target.tensor, target.start + top * SIDE))
                # The weight's buffers take turns: by tile if there are two, and else by chunk.
                for place, right in enumerate(self._right):
                    with program.tik.if_scope(tik.all(half == place, has_two >= int(place != side))):
                        self._weight.load(right, chunk, tiles.part(place * has_two))
            left = self._in_l1(target, side, panel, chunk)
            with program.tik.if_scope(has_two == 0):
                self._cube.multiply(self._sums[0], left, self._right[side], panel, chunk, tiles.part(0), offset == 0)
            if len(self._sums) > 1:
                with program.tik.else_scope():
                    for place, (sums, right) in enumerate(zip(self._sums, self._right)):
                        self._cube.multiply(sums, left, right, panel, chunk, tiles.part(place), offset == 0)

    def _compute_share(self, panel: Span, slot: Place, share: Integer, shares: Integer) -> None:
        """One of `shares` parts of those chunks of a panel that fall to this core."""
        part, parts = self._share * shares + share, self._sharers * shares
        for chunk, offset, _ in self._chunks(0, sides=1):
            with self._program.tik.if_scope(offset * parts // self._problem.depth == part):
                self._prologue.run(panel, chunk, self._at(slot, offset))

    def _chunks(self, segment: Integer, place: int = 0, sides: int = 2) -> Iterator[tuple[Span, Integer, int]]:
        """Each chunk of a segment of K, with its offset in the segment and its side of the doubled buffers.

        After an odd number of chunks, the tile in the second `place` begins on the second side, which is free first.
        """
        program, depth = self._program, self._problem.depth
        start = program.let(segment * self._segment_depth)
        length = program.minimum(depth - start, self._segment_depth)
        if depth >= CHUNK_DEPTH:
            skipped = program.let(place * ceil_div(length, CHUNK_DEPTH) % 2)
            for turn, side in program.in_turn(skipped + length // CHUNK_DEPTH, range(sides)):
                offset = program.let((turn - skipped) * CHUNK_DEPTH)
                with program.tik.if_scope(offset >= 0):
                    yield Span(program.let(start + offset), CHUNK_DEPTH), offset, side
        whole, rest = divmod(depth, CHUNK_DEPTH)
        if rest:
            with program.tik.if_scope(start + length == depth):
                yield Span(program.let(depth - rest), rest), length - rest, whole % sides

    def _in_l1(self, source: Place, side: int, panel: Span, chunk: Span) -> Place:
        if not self._tiles.uses_ring:
            return source
        pitch = self._tiles.panel_rows
        copy_bursts(self._program, self._left[side], 0, *source, chunk.fractals, panel.fractals * SIDE, pitch, pitch)
        return Place(self._left[side], 0)

    def _multiply(
        self, sums: Tensor, left: Place, side: int, panel: Span, chunk: Span, tile: Span, is_first: Integer
    ) -> None:
        self._weight.load(self._right[side], chunk, tile)
        self._cube.multiply(sums, left, self._right[side], panel, chunk, tile, is_first)

    def _empty(self, sums: Tensor, number: Integer, panel: Span, tile: Span) -> None:
        """Free an accumulator of the tile that has this number in its batch."""
        program = self._program
        if not self._relay:
            self._epilogue.run(Place(sums, 0), panel, tile)
            return
        with program.tik.if_scope(panel.length != self._direct_rows):
            most = self._tiles.panel_rows * self._tiles.tile_columns // FRACTAL
            drain(program, self._relayed(number), sums, panel.fractals * tile.fractals, most)
        if self._direct_rows:
            with program.tik.else_scope():
                self._epilogue.store_one_row(sums, panel, tile)

    def _relayed(self, number: Integer) -> Place:
        ((tensor, start),) = self._relay
        return Place(tensor, start + number * (self._tiles.panel_rows * self._tiles.tile_columns))

    def _at(self, panel: Place, offset: Integer) -> Place:
        return Place(panel.tensor, panel.start + offset * self._tiles.panel_rows)
