"""The Vector unit's stages, before and after the product. kernel.py puts them in order."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator, Sequence

from ..idioms.program import FLOAT32_LANES, Integer, Program, Tensor, ceil_div, lane_groups, per_block, round_up
from ..idioms.rows import Rows, copy_bursts
from .activation import Activation
from .cube_stages import FRACTAL, Place, Span, drain
from .tiling import CHUNK_DEPTH, MAX_TILE_COLUMNS, SIDE, Problem, Tiles, segment_count

PIECE = 8192  # values in one pass of the Vector unit: 32 KiB of float32


class VectorCores:
    """The one or two that serve a Cube. Each has a UB of its own, with the same tensors in it."""

    def __init__(self, program: Program, count: int) -> None:
        self._program, self.count = program, count

    @contextmanager
    def each(self) -> Iterator[Integer]:
        if self.count == 1:
            yield 0
            return
        with self._program.tik.for_range(0, self.count, subblock_num=self.count, enable_subblk=True) as index:
            yield self._program.let(index)

    def zeroed_buffer(self, name: str, dtype: str, length: int) -> Tensor:
        buffer = self._program.buffer(name, dtype, length)
        with self.each():
            self._program.clear(buffer, length)
        return buffer


class Prologue:
    """Rows of the inputs → the left factor → strips, in L1 or in the ring. Two Vector cores halve a chunk's K."""

    def __init__(
        self, program: Program, problem: Problem, tiles: Tiles, vectors: VectorCores, inputs: Sequence[Tensor]
    ) -> None:
        self._program, self._vectors, self._depth, self._panel_rows = program, vectors, problem.depth, tiles.panel_rows
        width = CHUNK_DEPTH // vectors.count
        self.piece_rows = PIECE // width
        self._strip_pitch = self.piece_rows + 1  # so that the strips of a repeat fall in different UB banks
        self._inputs = [Rows(program, each, problem.depth, program.sizes[0] * problem.depth) for each in inputs]
        self._loaded = [vectors.zeroed_buffer(f"{each.name}_piece", "float16", PIECE) for each in inputs]
        self._strips = vectors.zeroed_buffer("left_strips", "float16", self._strip_pitch * width)
        self.activation = Activation(program, problem.activation, PIECE)

    def run(self, panel: Span, chunk: Span, target: Place) -> None:
        """The padding of K becomes zero. Padding rows keep older values, and their products are dropped."""
        program, pitch = self._program, round_up(ceil_div(chunk.length, self._vectors.count), SIDE)
        with self._vectors.each() as vector:
            left = program.let(vector * pitch)
            part = Span(chunk.start + left, program.minimum(chunk.length - left, pitch))
            with program.tik.if_scope(part.length > 0), program.loop(0, ceil_div(panel.length, self.piece_rows)) as n:
                top = program.let(n * self.piece_rows)
                rows = Span(panel.start + top, program.minimum(panel.length - top, self.piece_rows))
                start = target.start + left * self._panel_rows + top * SIDE
                self._run_piece(rows, part, pitch, Place(target.tensor, start))

    def _run_piece(self, rows: Span, part: Span, pitch: int, target: Place) -> None:
        program, activation = self._program, self.activation
        for matrix, loaded in zip(self._inputs, self._loaded):
            matrix.load_padded(loaded, pitch, rows.start * self._depth + part.start, rows.length, part.length)
        activation.apply(self._loaded, program.let(ceil_div(rows.length * pitch, FLOAT32_LANES)))
        for column, lanes in lane_groups(pitch):  # a repeat rounds 64 values of one row into four strips
            strips, values = self._strips[column * self._strip_pitch], activation.values[column]
            program.tik.vconv(lanes, "", strips, values, rows.length, self._strip_pitch, 1, 1, pitch // 8)
        pitches = (self._strip_pitch, self._panel_rows)
        copy_bursts(program, *target, self._strips, 0, part.fractals, rows.fractals * SIDE, *pitches)


class Epilogue:
    """A tile in L0C → plus bias → rows of y. Two Vector cores take its pieces in turn."""

    _ROWS = PIECE // MAX_TILE_COLUMNS

    def __init__(
        self,
        program: Program,
        problem: Problem,
        tiles: Tiles,
        vectors: VectorCores,
        bias: Tensor | None,
        y: Tensor,
        scratch: Sequence[Tensor],
    ) -> None:
        """`scratch` is three buffers that each take a float32 piece."""
        self._program, self._problem, self._vectors, self._y = program, problem, vectors, y
        self._segments, dtype = segment_count(problem, tiles), tile_dtype(problem, tiles)
        self._y_rows = Rows(program, y, problem.columns, program.sizes[0] * problem.columns)
        self._sums, self._earlier_sums = scratch[:2]
        self._rounded = scratch[2].reinterpret_cast_to("float16")
        self._row_blocks = SIDE // per_block(dtype)  # of a strip
        self._strip_pitch = self._row_blocks * self._ROWS + 1  # in blocks; one more for the UB banks
        length = self._strip_pitch * per_block(dtype) * MAX_TILE_COLUMNS // SIDE
        self._strips = vectors.zeroed_buffer("y_strips", dtype, length)
        self._bias = vectors.zeroed_buffer("bias_row", "float32", MAX_TILE_COLUMNS)
        self._bias_rows = None if bias is None else Rows(program, bias, problem.columns, problem.columns)
        if problem.bias_dtype == "float16":
            self._narrow_bias = vectors.zeroed_buffer("bias_float16", "float16", MAX_TILE_COLUMNS)

    def run(
        self,
        source: Place,
        panel: Span,
        tile: Span,
        part: Span | None = None,
        segment: Integer = 0,
        partial: Place | None = None,
    ) -> None:
        """`source` is L0C, or its copy in GM. Between segments of K, the tile's sums wait in `partial`.

        `part` counts rows from the top of the panel, and may reach past its end. A tile's parts must come in order.
        """
        program, count = self._program, self._vectors.count
        first, length = part or (0, panel.length)
        end = program.minimum(first + length, panel.length)
        pieces = ceil_div(end - program.minimum(first, end), self._ROWS)
        with self._vectors.each() as vector:
            with program.tik.if_scope(first == 0):
                self._load_bias(tile, segment)
            with program.loop(0, ceil_div(pieces - vector, count)) as turn:
                top = program.let(first + (turn * count + vector) * self._ROWS)
                rows = program.minimum(end - top, self._ROWS)
                self._fetch(source, panel, Span(top, rows), tile)
                self._join_strips(rows)
                if partial is None:
                    self._store(Span(panel.start + top, rows), tile)
                else:
                    waiting = partial.tensor[partial.start + top * MAX_TILE_COLUMNS]
                    self._accumulate(waiting, segment, Span(panel.start + top, rows), tile)

    def _accumulate(self, waiting: Tensor, segment: Integer, rows: Span, tile: Span) -> None:
        """Only this core adds there, so the order is fixed. An atomic store spares the pipe that loads the weight."""
        tik, repeats = self._program.tik, self._repeats(rows.length)
        with tik.if_scope(segment == 0):
            tik.data_move(waiting, self._sums, 0, 1, repeats * 8, 0, 0)
        with tik.elif_scope(segment + 1 < self._segments):
            tik.set_atomic_add(1)
            tik.data_move(waiting, self._sums, 0, 1, repeats * 8, 0, 0)
            tik.set_atomic_add(0)
        with tik.else_scope():
            tik.data_move(self._earlier_sums, waiting, 0, 1, repeats * 8, 0, 0)
            tik.vadd(FLOAT32_LANES, self._sums, self._sums, self._earlier_sums, repeats, 1, 1, 1, 8, 8, 8)
            self._store(rows, tile)

    def store_one_row(self, sums: Tensor, panel: Span, tile: Span) -> None:
        """Straight from L0C. fixpipe writes strips, and only those of a single row are row-major."""
        target = Place(self._y, panel.start * self._problem.columns + tile.start)
        drain(self._program, target, sums, tile.fractals, MAX_TILE_COLUMNS // SIDE, rows=1)

    def _repeats(self, rows: Integer) -> Integer:
        return rows * (MAX_TILE_COLUMNS // FLOAT32_LANES)

    def _load_bias(self, tile: Span, segment: Integer) -> None:
        if self._bias_rows is None:
            return
        tik, is_narrow = self._program.tik, self._problem.bias_dtype == "float16"
        loaded = self._narrow_bias if is_narrow else self._bias
        self._bias_rows.load_padded(loaded, MAX_TILE_COLUMNS, tile.start, 1, tile.length)
        if is_narrow:
            tik.vconv(FLOAT32_LANES, "", self._bias, loaded, self._repeats(1), 1, 1, 8, 4)
        if self._segments > 1:
            with tik.if_scope(segment > 0):
                self._program.clear(self._bias, MAX_TILE_COLUMNS)

    def _fetch(self, source: Place, panel: Span, piece: Span, tile: Span) -> None:
        """In L0C a strip is as high as the last mmad's rows."""
        start, fractal_blocks = source.start + piece.start * SIDE, FRACTAL // per_block(self._strips.dtype)
        if self._problem.is_split:
            sizes = (tile.fractals, self._row_blocks * piece.length, fractal_blocks * panel.fractals, self._strip_pitch)
            copy_bursts(self._program, self._strips, 0, source.tensor, start, *sizes)
        else:
            gaps = (self._strip_pitch - fractal_blocks * piece.fractals, panel.fractals - piece.fractals)
            self._program.tik.tensor_mov(self._strips, source.tensor[start], "m", tile.fractals, piece.fractals, *gaps)

    def _join_strips(self, rows: Integer) -> None:
        """A repeat takes the same block of one row from each of eight strips. Float32 sums gain the bias meanwhile."""
        tik, pitch, block = self._program.tik, self._strip_pitch, per_block(self._strips.dtype)
        for strip in range(0, MAX_TILE_COLUMNS // SIDE, 8):
            for within in range(0, SIDE, block):
                column, source = strip * SIDE + within, self._strips[strip * pitch * block + within]
                row_strides = (MAX_TILE_COLUMNS // block, self._row_blocks)
                if self._strips.dtype == "float16":
                    tik.vmuls(8 * block, self._rounded[column], source, 1.0, rows, 1, pitch, *row_strides)
                else:
                    operands = (self._sums[column], source, self._bias[column])
                    tik.vadd(FLOAT32_LANES, *operands, rows, 2, pitch, 2, *row_strides, 0)

    def _store(self, rows: Span, tile: Span) -> None:
        result = self._sums if self._y.dtype == "float32" else self._rounded
        if self._strips.dtype != self._y.dtype:
            self._program.tik.vconv(FLOAT32_LANES, "", result, self._sums, self._repeats(rows.length), 1, 1, 4, 8)
        offset = rows.start * self._problem.columns + tile.start
        self._y_rows.store(result, MAX_TILE_COLUMNS, offset, rows.length, tile.length)


def tile_dtype(problem: Problem, tiles: Tiles) -> str:
    """In which a tile leaves L0C. If nothing is to be added, it is rounded on the way."""
    return problem.out_dtype if problem.bias_dtype is None and segment_count(problem, tiles) == 1 else "float32"
