"""A task's columns of `right`, as register tiles read them: a block of the depth at a time.

Memory is read while the tiles multiply: each of them prefetches its share of the next block, one cache line in every
turn of its loop. Prefetches in one burst would stall the loads behind them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial

from tbe_ops.backends.cpu.codegen import vector
from tbe_ops.backends.cpu.codegen.builder import (
    LANES,
    Expr,
    address,
    ceil_div,
    choose,
    div,
    int64,
    maximum,
    minimum,
    mod,
    splat,
)
from tbe_ops.backends.cpu.codegen.frame import TaskFrame, element_bytes
from tbe_ops.backends.cpu.codegen.graph import element_type
from tbe_ops.backends.cpu.codegen.product_operands import ProductOperands
from tbe_ops.emulator.apache_tvm import tirx

DEPTH = 256  # of a block; a tile's rows of `left` then stay in L1 while its columns pass through
UNROLL = 4  # steps in one turn of a tile's loop, whose own instructions count when another thread shares the core
_TURNS = DEPTH // UNROLL
_LINE_BYTES = 64
_CACHED_ELEMENTS = 2**19  # a matrix up to this size is likely to be in a cache
_ROWS_WORTH_WIDENING = 8  # of tiles; each would widen 16-bit floats anew, which on many CPUs takes a multiplier
_ROWS_AHEAD = 8


class Panel(ABC):
    """A piece is a row of a row-major matrix, or else a square of 16 × 16. Pieces count through all blocks."""

    def __init__(self, of: ProductOperands, frame: TaskFrame, first: Expr, columns: Expr, width: int, rows: Expr):
        """`width` is a tile's, and `rows` is how many rows of tiles read each block."""
        self._of, self._frame, self._b = of, frame, of.b
        self.first, self.columns, self._width = first, columns, width
        b, tiles = of.b, of.b.let(ceil_div(columns, width))
        self._strips = b.let(tiles * (width // LANES))
        self._bottom = b.let(ceil_div(of.depth, DEPTH) * DEPTH)
        self._is_row_major = of.runs_along_columns and not of.is_blocked
        self._pieces = DEPTH if self._is_row_major else b.let(self._strips * (DEPTH // LANES))  # of a block
        would_not_pay = tirx.any(int64(of.depth * of.columns) <= _CACHED_ELEMENTS, int64(of.depth) < DEPTH // 4)
        self._pieces_per_tile = b.let(choose(would_not_pay, 0, ceil_div(self._pieces, maximum(rows * tiles, 1))))
        self._next_piece = b.variables(1, "int64")
        self._wanted = b.variables(_TURNS, "int64")  # for each turn, an offset in the matrix to prefetch
        with b.loop(0, _TURNS) as turn:
            b.assign(self._wanted, turn, 0)

    @abstractmethod
    def steps(self, top: Expr, k: Expr, count: int, column: Expr) -> Iterator[list[Expr]]:
        """A tile's vectors for `count` steps, from row `k` of the block at `top`."""

    def start_block(self, top: Expr) -> None:
        self._b.assign(self._next_piece, 0, self._first_piece(top + DEPTH))

    def start_tile(self, top: Expr) -> None:
        """Choose what it prefetches."""
        b, lines = self._b, self._b.variables(1, "int64")
        begin = b.read(self._next_piece, 0)
        end = b.let(minimum(begin + self._pieces_per_tile, self._first_piece(top + 2 * DEPTH)))

        def want(offset: Expr) -> None:
            line = b.read(lines, 0)
            b.assign(lines, 0, line + 1)
            for has_turn in b.branches(line < _TURNS):
                if has_turn:
                    b.assign(self._wanted, line, offset)
                else:
                    self._prefetch(offset)

        b.assign(lines, 0, 0)
        with b.loop(begin, end) as piece:
            self._locate(piece, want)
        b.assign(self._next_piece, 0, end)

    def prefetch(self, k: Expr) -> None:
        """In the turn that starts at row `k` of a block."""
        self._prefetch(self._b.read(self._wanted, div(k, UNROLL)))

    def _prefetch(self, offset: Expr) -> None:
        self._b.prefetch(self._frame.buffer(self._of.matrix), offset)

    def _first_piece(self, top: Expr) -> Expr:
        return div(top, DEPTH) * self._pieces

    def _locate(self, piece: Expr, found: Callable[[Expr], None]) -> None:
        """Pass on the offset of each cache line of a piece."""
        b, of = self._b, self._of
        vectors_per_line = max(_LINE_BYTES // (LANES * element_bytes(of.matrix)), 1)
        locate = partial(of.locate_right, self._frame, found=found)
        k, column = (piece, 0) if self._is_row_major else self._square(piece)
        # After the last block comes the first of the next panel, which this thread is likely to take.
        is_past = k >= self._bottom
        k, first = b.let(k - choose(is_past, self._bottom, 0)), b.let(self.first + choose(is_past, self.columns, 0))
        with b.when(k < of.depth):
            if self._is_row_major:
                with b.loop(0, self.columns, vectors_per_line * LANES) as column:
                    locate(k, first + column)
            else:
                with b.loop(0, LANES, vectors_per_line if of.is_blocked else 1) as line:
                    down, across = (line, 0) if of.runs_along_columns else (0, line)
                    locate(k + down, first + column + across)

    def _square(self, piece: Expr) -> tuple[Expr, Expr]:
        """Its first row and column. Squares go down a block's strips, as memory does."""
        b, squares = self._b, DEPTH // LANES
        strip = b.let(div(piece, squares))
        k = b.let(div(strip, self._strips) * DEPTH + mod(piece, squares) * LANES)
        return k, b.let(mod(strip, self._strips) * LANES)


class _StoredPanel(Panel):
    """`right` is in strips already, as a packed weight is, and is read where it lies."""

    def steps(self, top: Expr, k: Expr, count: int, column: Expr) -> Iterator[list[Expr]]:
        b, frame, matrix = self._b, self._frame, self._of.matrix
        dtype, strips = element_type(matrix), []
        for lane in range(0, self._width, LANES):
            strip = div(minimum(self.first + column + lane, self._of.columns - 1), LANES)  # the last fills up a tile
            start = address(frame.buffer(matrix), frame.offset(matrix, [strip, 0, top + k, 0]))
            strips.append(b.view(start, vector.storage_dtype(dtype), "strip"))
        for step in range(count):
            yield [b.let(vector.widen(b.load(strip, step * LANES), dtype)) for strip in strips]


class _CopiedPanel(Panel):
    """Each block of `right` is widened into the start of `local`, as [tile][k][column]."""

    def start_block(self, top: Expr) -> None:
        super().start_block(top)
        b, depth = self._b, self._b.let(minimum(DEPTH, self._of.depth - top))
        # Columns that pad a tile are zeroed, because stale bits could be denormals, which are slow.
        with b.loop(ceil_div(self.columns, LANES), self._strips) as strip, b.loop(0, depth) as k:
            self._store(k, strip * LANES, splat(0.0))
        if self._is_row_major:
            self._copy_rows(top, depth)
        else:
            (self._copy_strips if self._of.runs_along_columns else self._copy_transposed)(top, depth)

    def steps(self, top: Expr, k: Expr, count: int, column: Expr) -> Iterator[list[Expr]]:
        b = self._b
        tile = b.view(address(self._frame.local, column * DEPTH + k * self._width), "float32", "tile")
        for step in range(count):
            yield [b.load(tile, step * self._width + lane) for lane in range(0, self._width, LANES)]

    # A copy prefetches too, for a thread's first block and for what has dropped out of L2.
    def _copy_rows(self, top: Expr, depth: Expr) -> None:
        b, of, frame = self._b, self._of, self._frame
        with b.loop(0, depth) as k:
            for column, count in b.vectors(0, self.columns):
                of.prefetch_right(frame, top + k + _ROWS_AHEAD, self.first + column)
                self._store(k, column, of.right_along_columns(frame, top + k, self.first + column, count))

    def _copy_strips(self, top: Expr, depth: Expr) -> None:
        for column, count in self._b.vectors(0, self.columns):
            with self._b.loop(0, depth) as k:
                self._store(k, column, self._of.right_along_columns(self._frame, top + k, self.first + column, count))

    def _copy_transposed(self, top: Expr, depth: Expr) -> None:
        b, of, frame = self._b, self._of, self._frame
        with b.loop(0, self.columns, LANES) as column:
            for k, count in b.vectors(0, depth):
                square = []
                for lane in range(LANES):
                    of.prefetch_right(frame, top + k, self.first + column + lane + LANES)
                    square.append(of.right_along_depth(frame, top + k, self.first + column + lane, count))
                for row, value in enumerate(vector.transpose(b, square)):
                    self._store(k + row, column, value)

    def _store(self, k: Expr, column: Expr, value: Expr) -> None:
        lane = mod(column, self._width)
        self._b.store(self._frame.local, (column - lane) * DEPTH + k * self._width + lane, value)


def panels(
    of: ProductOperands, frame: TaskFrame, first: Expr, columns: Expr, width: int, rows: Expr
) -> Iterator[Panel]:
    """Write a branch for each kind that may serve these columns."""
    dtype = element_type(of.matrix)
    can_stay = of.is_in_strips and (dtype != "float16" or of.b.isa.converts_float16)
    for stays in of.b.branches(can_stay and (dtype == "float32" or rows < _ROWS_WORTH_WIDENING)):
        yield (_StoredPanel if stays else _CopiedPanel)(of, frame, first, columns, width, rows)
