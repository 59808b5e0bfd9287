"""The schedule of FusedGeluMatMul in TIK.

Each core has a range of rows and, when rows are few, a range of columns. It takes its rows a panel at a time. GELU runs
once for a panel, which is then multiplied by each tile of columns, a chunk of K at a time.

    panel in L1 (310P, 910)      x → UB → L1 → L0A       GELU of a chunk overlaps the first tile's earlier chunks
    panel in a ring (910B, A3)   x → UB → GM → L1 → L0A  GELU of the next panel overlaps all tiles of this one

The ring has two slots a core. It also serves the unified cores when K is too long for a panel in L1.
"""

from __future__ import annotations

from typing import Iterator, NamedTuple

from tbe import tik
from tbe.common import platform

from ..idioms.program import Integer, Program, Tensor, ceil_div, round_up
from ..idioms.rows import copy_bursts
from .stages import Activation, Cube, Epilogue, Place, Span, Weight
from .tiling import CHUNK_DEPTH, SIDE, Problem, Tiles, accumulator_count, host_tiling, is_split_core


class Memory(NamedTuple):
    """The kernel's tensors in GM."""

    x: Tensor
    w: Tensor
    bias: Tensor | None
    y: Tensor
    ring: list[Tensor]
    relay: Tensor | None  # takes finished tiles from the Cube core to the Vector core


def build_kernel(problem: Problem, tiles: Tiles, kernel_name: str) -> None:
    known_shapes = None if -1 in problem.x_shape else [problem.x_shape]
    program = Program(host_tiling(problem, tiles), known_shapes, has_ub=not is_split_core())
    panel_rows = platform.get_soc_spec("CORE_NUM") * tiles.panel_rows  # of all cores
    ring_length, relay_length = panel_rows * round_up(problem.depth, SIDE), panel_rows * tiles.tile_columns
    memory = Memory(
        x=program.argument("x", "float16"),
        w=program.argument("w", "float16"),
        bias=program.argument("bias", problem.bias_dtype) if problem.bias_dtype else None,
        y=program.argument("y", problem.out_dtype),
        ring=[program.workspace(f"ring_{slot}", "float16", ring_length) for slot in range(2 if tiles.uses_ring else 0)],
        relay=program.workspace("relay", "float32", relay_length) if is_split_core() else None,
    )
    with program.on_each_core() as core:
        Core(program, problem, tiles, memory, core).run()
    program.build(kernel_name, [tensor for tensor in memory[:3] if tensor is not None], [memory.y])


class Division:
    """A span cut into nearly equal parts of whole fractals."""

    def __init__(self, program: Program, whole: Span, count: Integer) -> None:
        self._program, self._whole, self.count = program, whole, program.let(count)

    def part(self, index: Integer) -> Span:
        first, fractals = self._program.share(self._whole.fractals, index, self.count)
        length = self._program.minimum(fractals * SIDE, self._whole.length - first * SIDE)
        return Span(self._program.let(self._whole.start + first * SIDE), length)


class Core:
    def __init__(self, program: Program, problem: Problem, tiles: Tiles, memory: Memory, core: Integer) -> None:
        self._program, self._depth, self._tiles = program, problem.depth, tiles
        (all_rows,), (_, row_parts, column_parts) = program.sizes, program.choices
        rows = Division(program, Span(0, all_rows), row_parts).part(core // column_parts)
        columns = Division(program, Span(0, problem.columns), column_parts).part(core % column_parts)
        self._panels = Division(program, rows, ceil_div(rows.length, tiles.panel_rows))
        self._column_tiles = Division(program, columns, ceil_div(columns.length, tiles.tile_columns))

        self._activation = Activation(program, problem, tiles, memory.x, all_rows)
        self._weight = Weight(program, problem, tiles, memory.w)
        self._cube = Cube(program, problem, tiles, self._weight.strip_pitch)
        self._epilogue = Epilogue(program, problem, tiles, memory.bias, memory.y, all_rows)

        def buffers(name: str, dtype: str, length: int, scope: str, count: int = 2) -> list[Tensor]:
            return [program.buffer(f"{name}_{side}", dtype, length, scope) for side in range(count)]

        panel_length, tile_length = (
            tiles.panel_rows * round_up(problem.depth, SIDE),
            tiles.panel_rows * tiles.tile_columns,
        )
        self._slots = [Place(slot, core * panel_length) for slot in memory.ring]
        self._relay = None if memory.relay is None else Place(memory.relay, core * tile_length)
        self._sums = buffers("sums", "float32", tile_length, tik.scope_cc, accumulator_count(tiles))
        self._right = buffers("w_chunk", "float16", CHUNK_DEPTH * tiles.tile_columns, tik.scope_cbuf)
        if tiles.uses_ring:
            self._left = buffers("panel_chunk", "float16", tiles.panel_rows * CHUNK_DEPTH, tik.scope_cbuf)
        else:
            self._left = buffers("panel", "float16", panel_length, tik.scope_cbuf, count=1)

    def run(self) -> None:
        if self._tiles.uses_ring:
            self._run_through_ring()
        else:
            self._run_in_l1()

    def _run_in_l1(self) -> None:
        program = self._program
        with program.loop(0, self._panels.count) as index:
            panel = self._panels.part(index)
            for tile_index, sums in program.in_turn(self._column_tiles.count, self._sums):
                tile = self._column_tiles.part(tile_index)
                for chunk, side in self._chunks():
                    left = self._at(Place(self._left[0], 0), chunk)
                    with program.tik.if_scope(tile_index == 0):
                        self._activation.run(panel, chunk, left)
                    self._multiply(sums, left, side, panel, chunk, tile)
                self._write(sums, panel, tile)

    def _run_through_ring(self) -> None:
        program, tile_count = self._program, self._column_tiles.count
        with program.tik.if_scope(self._panels.count > 0):
            self._activate_share(self._panels.part(0), self._slots[0], 0, 1)
        for index, (slot, next_slot) in program.in_turn(self._panels.count, [self._slots, self._slots[::-1]]):
            panel = self._panels.part(index)
            for tile_index, sums in program.in_turn(tile_count, self._sums):
                tile = self._column_tiles.part(tile_index)
                for chunk, side in self._chunks():
                    left = self._fetch_from_ring(slot, side, panel, chunk)
                    self._multiply(sums, left, side, panel, chunk, tile)
                # The Vector unit works in order. This share comes first, so that it does not wait for the tile.
                with program.tik.if_scope(index + 1 < self._panels.count):
                    self._activate_share(self._panels.part(index + 1), next_slot, tile_index, tile_count)
                self._write(sums, panel, tile)

    def _chunks(self) -> Iterator[tuple[Span, int]]:
        """Each chunk of K, with the side of the doubled buffers that it uses."""
        whole, rest = divmod(self._depth, CHUNK_DEPTH)
        if whole:
            for index, side in self._program.in_turn(whole, range(2)):
                yield Span(self._program.let(index * CHUNK_DEPTH), CHUNK_DEPTH), side
        if rest:
            yield Span(self._program.let(whole * CHUNK_DEPTH), rest), whole % 2

    def _activate_share(self, panel: Span, slot: Place, share: Integer, shares: Integer) -> None:
        """One of `shares` parts of a panel's chunks."""
        for chunk, _ in self._chunks():
            with self._program.tik.if_scope(chunk.start * shares // self._depth == share):
                self._activation.run(panel, chunk, self._at(slot, chunk))

    def _fetch_from_ring(self, slot: Place, side: int, panel: Span, chunk: Span) -> Place:
        source, pitch = self._at(slot, chunk), self._tiles.panel_rows
        copy_bursts(self._program, self._left[side], 0, *source, chunk.fractals, panel.fractals * SIDE, pitch, pitch)
        return Place(self._left[side], 0)

    def _multiply(self, sums: Tensor, left: Place, side: int, panel: Span, chunk: Span, tile: Span) -> None:
        self._weight.load(self._right[side], chunk, tile)
        self._cube.multiply(sums, left, self._right[side], panel, chunk, tile)

    def _write(self, sums: Tensor, panel: Span, tile: Span) -> None:
        self._epilogue.run(sums, self._relay, self._activation.gelu.values, panel, tile)

    def _at(self, panel: Place, chunk: Span) -> Place:
        return Place(panel.tensor, panel.start + chunk.start * self._tiles.panel_rows)
