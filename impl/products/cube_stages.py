"""The Cube's stages of a product, on one core. kernel.py puts them in order.

In L1, in L0C and in the ring a matrix is a row of strips: [columns / 16][rows][16]. One row of a float16 strip is one
block, so sizes in rows and sizes in blocks are the same numbers there.
"""

from __future__ import annotations

from typing import NamedTuple

from tbe import tik
from tbe.common import platform

from ..idioms.program import Integer, Program, Tensor, ceil_div, round_up
from ..idioms.rows import Rows, copy_bursts
from .tiling import CHUNK_DEPTH, MAX_TILE_COLUMNS, SIDE, Problem, Tiles

FRACTAL = SIDE * SIDE
MAX_ND2NZ_PITCH = 65535
STAGED_WEIGHT_ROWS = 128  # 64 KiB of UB


class Span(NamedTuple):
    """A range of rows, of columns or of K. It starts at a multiple of 16."""

    start: Integer
    length: Integer

    @property
    def fractals(self) -> Integer:
        return ceil_div(self.length, SIDE)


class Place(NamedTuple):
    tensor: Tensor
    start: Integer


class Weight:
    """w → L1, as strips of the matrix that is stored: [K, N], or [N, K] if it is transposed."""

    def __init__(self, program: Program, problem: Problem, tiles: Tiles, w: Tensor) -> None:
        self._program, self._problem, self._w = program, problem, w
        shape = (problem.depth, problem.columns)
        self._rows, self._columns = shape[::-1] if problem.transpose_w else shape
        self.strip_pitch = tiles.tile_columns if problem.transpose_w else CHUNK_DEPTH
        if problem.is_fractal:
            self._load = self._load_fractals
        elif problem.is_split:
            self._load = self._load_converting
        else:
            self._load = self._load_through_ub
            self._matrix = Rows(program, w, self._columns, self._rows * self._columns)
            self._staged = program.zeroed_buffer("w_rows", "float16", STAGED_WEIGHT_ROWS * MAX_TILE_COLUMNS)

    def load(self, l1: Tensor, chunk: Span, tile: Span) -> None:
        self._load(l1, *((tile, chunk) if self._problem.transpose_w else (chunk, tile)))

    def _load_fractals(self, l1: Tensor, rows: Span, columns: Span) -> None:
        stored_rows = round_up(self._rows, SIDE)
        start = columns.start * stored_rows + rows.start * SIDE
        burst = rows.fractals * SIDE
        copy_bursts(self._program, l1, 0, self._w, start, columns.fractals, burst, stored_rows, self.strip_pitch)

    def _load_converting(self, l1: Tensor, rows: Span, columns: Span) -> None:
        """The transfer itself makes strips, and pads their columns with zeros."""
        program = self._program

        def move(to_row: Integer, from_row: Integer, count: Integer) -> None:
            source = self._w[(rows.start + from_row) * self._columns + columns.start]
            strides = (0, min(self._columns, MAX_ND2NZ_PITCH), self.strip_pitch, 1, self.strip_pitch * SIDE)
            program.move_nd_to_nz(l1[to_row * SIDE], source, 1, count, columns.length, *strides)

        if self._columns <= MAX_ND2NZ_PITCH:
            move(0, 0, rows.length)
        else:
            with program.loop(0, rows.length) as row:
                move(row, row, 1)
        if self._rows % SIDE:  # padding rows need only be finite, since they meet zeros or are dropped
            with program.loop(program.let(rows.length), rows.fractals * SIDE) as row:
                move(row, 0, 1)

    def _load_through_ub(self, l1: Tensor, rows: Span, columns: Span) -> None:
        """Slow, at a block a burst. op_info asks CANN, through heavyOp, to prefer FRACTAL_NZ."""
        program, pitch = self._program, MAX_TILE_COLUMNS
        with program.loop(0, ceil_div(rows.length, STAGED_WEIGHT_ROWS)) as part:
            top = program.let(part * STAGED_WEIGHT_ROWS)
            count = program.minimum(rows.length - top, STAGED_WEIGHT_ROWS)
            offset = (rows.start + top) * self._columns + columns.start
            self._matrix.load_padded(self._staged, pitch, offset, count, columns.length)
            with program.loop(0, columns.fractals) as strip:
                to = (strip * self.strip_pitch + top) * SIDE
                copy_bursts(program, l1, to, self._staged, strip * SIDE, round_up(count, SIDE), 1, pitch // SIDE, 1)


class Cube:
    """L1 → L0A and L0B → a float32 tile in L0C."""

    def __init__(self, program: Program, problem: Problem, tiles: Tiles, weight_strip_pitch: int) -> None:
        self._program, self._tiles, self._transposed = program, tiles, problem.transpose_w
        self._weight_fractals = weight_strip_pitch // SIDE
        self._operands = [
            (
                program.buffer(f"l0a_{side}", "float16", tiles.panel_rows * tiles.step_depth, tik.scope_ca),
                program.buffer(f"l0b_{side}", "float16", tiles.tile_columns * tiles.step_depth, tik.scope_cb),
            )
            for side in range(2)
        ]

    def multiply(
        self, sums: Tensor, left: Place, right: Tensor, panel: Span, chunk: Span, tile: Span, is_first: Integer
    ) -> None:
        """Add one chunk's products to `sums`; the first chunk overwrites them."""
        program = self._program
        row_fractals, strips = program.let(panel.fractals), program.let(tile.fractals)
        for step, top in enumerate(range(0, chunk.length, self._tiles.step_depth)):
            depth = Span(top, min(self._tiles.step_depth, chunk.length - top))
            a, b = self._operands[step % 2]
            self._load_left(a, left, row_fractals, depth)
            self._load_right(b, right, strips, depth)
            operands = (sums, a, b, row_fractals * SIDE, depth.length, strips * SIDE)
            if step:
                program.tik.mmad(*operands, 1)
                continue
            with program.tik.if_scope(is_first):  # mmad's accumulate flag must be a constant
                program.tik.mmad(*operands, 0)
            with program.tik.else_scope():
                program.tik.mmad(*operands, 1)

    def _load_left(self, l0a: Tensor, left: Place, row_fractals: Integer, depth: Span) -> None:
        """L0A is [row fractal][K fractal]."""
        pitch = self._tiles.panel_rows // SIDE
        start = left.start + depth.start * self._tiles.panel_rows
        if platform.api_check_support("tik.load2dv2"):
            for k in range(depth.fractals):
                source = left.tensor[start + k * pitch * FRACTAL]
                self._program.tik.load2dv2(l0a[k * FRACTAL], source, 0, row_fractals, depth.fractals - 1, 1, 0)
        else:  # the first version cannot leave gaps
            with self._program.loop(0, row_fractals) as m:
                self._load(l0a[m * depth.fractals * FRACTAL], left.tensor[start + m * FRACTAL], depth.fractals, pitch)

    def _load_right(self, l0b: Tensor, right: Tensor, strips: Integer, depth: Span) -> None:
        """L0B is [K fractal][strip], with K along each fractal's rows."""
        k_pitch, strip_pitch = (self._weight_fractals, 1) if self._transposed else (1, self._weight_fractals)
        for k in range(depth.fractals):
            source = right[(depth.start // SIDE + k) * k_pitch * FRACTAL]
            self._load(l0b[k * strips * FRACTAL], source, strips, strip_pitch, transpose=not self._transposed)

    def _load(self, target: Tensor, source: Tensor, fractals: Integer, stride: int, transpose: bool = False) -> None:
        if platform.api_check_support("tik.load2dv2"):
            self._program.tik.load2dv2(target, source, 0, fractals, 0, stride, 0, transpose)
        else:
            self._program.tik.load2dv1(target, source, 0, fractals, stride, 0, transpose)


def drain(program: Program, target: Place, sums: Tensor, count: Integer, most: int, rows: int = SIDE) -> None:
    """L0C → GM: the first `rows` rows of `count` fractals. fixpipe takes only constant sizes, so a bit at a time."""
    options = (
        None if target.tensor.dtype == "float32" else {"quantize_params": {"mode": "fp322fp16", "mode_param": None}}
    )
    count = program.let(count)
    for size in (1 << bit for bit in range(most.bit_length())):
        with program.tik.if_scope(count // size % 2 == 1):
            first = program.let(count % size)
            to = target.tensor[target.start + first * (rows * SIDE)]
            bursts = (1, 2 * rows * size) if rows == SIDE else (size, 2 * rows)  # a float32 row has two blocks
            program.tik.fixpipe(to, sums[first * FRACTAL], *bursts, 0, 0, options)
