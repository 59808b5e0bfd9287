"""One Cube product in TIK, whose left factor a stage in front computes: activation(x), or activation(gate) · up.

Each core has a range of rows and, when rows are few, a range of columns. It takes its rows a panel at a time. The
stage runs once for a panel, which is then multiplied by each tile of columns, a chunk of K at a time.

    panel in L1 (310P, 910)      x → UB → L1 → L0A       a K that is too long for L1 is taken a segment at a time
    panel in a ring (910B, A3)   x → UB → GM → L1 → L0A  the ring has two slots a core

The leading tiles of a panel, as many as L0C holds, follow the stage chunk by chunk. With a ring only the first panel
needs that: each later one is computed while the one before it is multiplied. With both Vector cores, cores that
have the same rows may instead compute a share of their first panel each, and meet at a barrier.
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
    shared: list[Tensor]  # first panels that several cores compute together, if any may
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
        shared=workspaces("shared", "float16", round_up(problem.depth, SIDE) // 2, 1 if may_share else 0),
        relay=workspaces("relay", tile_dtype(problem, tiles), relay_width, 1 if problem.is_split else 0),
        partial=workspaces("partial", "float32", partial_width, 1 if segment_count(problem, tiles) > 1 else 0),
    )
    with program.on_each_core() as core:
        Core(program, problem, tiles, memory, core).run()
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
        rows = Division(program, Span(0, all_rows), row_parts).part(core // column_parts)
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

        def own_parts(workspaces: list[Tensor]) -> list[Place]:
            return [Place(each, core * (each.shape[0] // platform.get_soc_spec("CORE_NUM"))) for each in workspaces]

        self._slots, self._relay, self._partial = map(own_parts, (memory.ring, memory.relay, memory.partial))
        panel_start = core // column_parts * (tiles.panel_rows * round_up(problem.depth, SIDE))
        self._shared, self._share = [Place(each, panel_start) for each in memory.shared], core % column_parts
        self._reads_shared = program.let(0)
        self._direct_rows = 0 if problem.bias_dtype or problem.columns % SIDE else 1  # of a panel that needs no relay
        tile_length = tiles.panel_rows * tiles.tile_columns
        self._sums = buffers("sums", "float32", tile_length, tik.scope_cc, accumulator_count(tiles))
        self._right = buffers("w_chunk", "float16", CHUNK_DEPTH * tiles.tile_columns, tik.scope_cbuf)
        if tiles.uses_ring:
            self._left = buffers("panel_chunk", "float16", tiles.panel_rows * CHUNK_DEPTH, tik.scope_cbuf)
        else:
            self._left = buffers("panel", "float16", tiles.panel_rows * self._segment_depth, tik.scope_cbuf, count=1)

    def run(self) -> None:
        if self._tiles.uses_ring:
            self._run_through_ring()
        else:
            self._run_in_l1()

    def _run_in_l1(self) -> None:
        program, home = self._program, Place(self._left[0], 0)
        with program.loop(0, self._panels.count) as index, program.loop(0, self._segment_count) as segment:
            panel = self._panels.part(index)
            self._lead(panel, home, segment)
            for tile_index, place in program.in_turn(self._column_tiles.count, range(len(self._sums))):
                tile = self._column_tiles.part(tile_index)
                with program.tik.if_scope(tile_index >= len(self._sums)):
                    self._follow(place, panel, home, segment, tile)
                partial = None
                for tensor, start in self._partial:
                    partial = Place(tensor, start + tile_index * (self._tiles.panel_rows * MAX_TILE_COLUMNS))
                self._epilogue.run(Place(self._sums[place], 0), panel, tile, segment, partial)

    def _run_through_ring(self) -> None:
        program, tile_count = self._program, self._column_tiles.count
        batch = program.let(_batch(self._problem, self._tiles))
        with program.tik.if_scope(tile_count < TILES_TO_BATCH):
            batch.set_as(len(self._sums))
        batches = program.let(ceil_div(tile_count, batch))
        shares = program.minimum(batches, MOST_SHARES)
        for shared in self._shared:
            with program.tik.if_scope(self._sharers > 1):
                self._compute_share(self._panels.part(0), shared, self._share, self._sharers)
                self._reads_shared.set_as(1)
            program.tik.block_barrier_all()
        with program.tik.if_scope(tik.all(self._panels.count > 0, self._sharers == 1)):
            self._lead(self._panels.part(0), self._slots[0], 0)
        for index, (slot, next_slot) in program.in_turn(self._panels.count, [self._slots, self._slots[::-1]]):
            panel = self._panels.part(index)
            with program.loop(0, batches) as batch_index:
                first = program.let(batch_index * batch)
                count = program.minimum(tile_count - first, batch)
                for number, place in program.in_turn(count, range(len(self._sums))):
                    tile = self._column_tiles.part(first + number)
                    with program.tik.if_scope(tik.any(index > 0, self._sharers > 1, first + number >= len(self._sums))):
                        self._follow(place, panel, slot, 0, tile)
                    self._empty(self._sums[place], number, panel, tile)
                # The Vector unit works in order. This share comes first, so that it does not wait for the tiles.
                with program.tik.if_scope(index + 1 < self._panels.count):
                    self._compute_share(self._panels.part(index + 1), next_slot, batch_index, shares)
                if self._relay:
                    with program.tik.if_scope(panel.length != self._direct_rows), program.loop(0, count) as number:
                        self._epilogue.run(self._relayed(number), panel, self._column_tiles.part(first + number))
            self._reads_shared.set_as(0)

    def _lead(self, panel: Span, home: Place, segment: Integer) -> None:
        """Compute the panel, and from it a tile in each accumulator."""
        tiles = self._column_tiles
        for chunk, offset, side in self._chunks(segment):
            self._prologue.run(panel, chunk, self._at(home, offset))
            left = self._in_l1(self._at(home, offset), side, panel, chunk)
            # The weight's buffers take turns: by tile if there are two, and else by chunk.
            with self._program.tik.if_scope(self._program.minimum(tiles.count, len(self._sums)) == 1):
                self._multiply(self._sums[0], left, side, panel, chunk, tiles.part(0), offset == 0)
            if len(self._sums) > 1:
                with self._program.tik.else_scope():
                    for place, sums in enumerate(self._sums):
                        self._multiply(sums, left, place, panel, chunk, tiles.part(place), offset == 0)

    def _follow(self, place: int, panel: Span, home: Place, segment: Integer, tile: Span) -> None:
        """One more tile, from a panel that is ready."""
        for chunk, offset, side in self._chunks(segment):
            for shared in self._shared:
                with self._program.tik.if_scope(self._reads_shared == 1):
                    self._in_l1(self._at(shared, offset), side, panel, chunk)
            with self._program.tik.if_scope(self._reads_shared == 0):
                left = self._in_l1(self._at(home, offset), side, panel, chunk)
            self._multiply(self._sums[place], left, side, panel, chunk, tile, offset == 0)

    def _compute_share(self, panel: Span, slot: Place, share: Integer, shares: Integer) -> None:
        """One of `shares` parts of a panel's chunks."""
        for chunk, offset, _ in self._chunks(0, sides=1):
            with self._program.tik.if_scope(offset * shares // self._problem.depth == share):
                self._prologue.run(panel, chunk, self._at(slot, offset))

    def _chunks(self, segment: Integer, sides: int = 2) -> Iterator[tuple[Span, Integer, int]]:
        """Each chunk of a segment of K, with its offset in the segment and its side of the doubled buffers."""
        program, depth = self._program, self._problem.depth
        start = program.let(segment * self._segment_depth)
        length = program.minimum(depth - start, self._segment_depth)
        if depth >= CHUNK_DEPTH:
            for index, side in program.in_turn(length // CHUNK_DEPTH, range(sides)):
                yield Span(program.let(start + index * CHUNK_DEPTH), CHUNK_DEPTH), index * CHUNK_DEPTH, side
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
