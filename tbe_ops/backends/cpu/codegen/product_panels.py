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
    clamp,
    div,
    maximum,
    minimum,
    mod,
    splat,
)
from tbe_ops.backends.cpu.codegen.frame import TaskFrame, element_bytes
from tbe_ops.backends.cpu.codegen.graph import element_type
from tbe_ops.backends.cpu.codegen.product_operands import ProductOperands

DEPTH = 256  # of a block; a tile's rows of `left` then stay in L1 while its columns pass through
UNROLL = 4  # steps in one turn of a tile's loop, whose own instructions count when another thread shares the core
_TURNS = DEPTH // UNROLL
_LINE_BYTES = 64
_ROWS_WORTH_WIDENING = 8  # of tiles; each would widen 16-bit floats anew, which on many CPUs takes a multiplier
_PIECES_AHEAD = 8  # of a copy, for the first block and for what has dropped out of L2


class Panel(ABC):
    """A piece is a row of a row-major matrix, or else a square of 16 × 16. Pieces count through all blocks."""

    def __init__(self, of: ProductOperands, frame: TaskFrame, first: Expr, columns: Expr, width: int, rows: Expr):
        """`width` is a tile's, and `rows` is how many rows of tiles read each block."""
        self._of, self._frame, self._b = of, frame, of.b
        self.first, self.columns, self._width = first, columns, width
        b, tiles = of.b, of.b.let(ceil_div(columns, width))
        self._strips = b.let(tiles * (width // LANES))
        self._is_row_major = of.runs_along_columns and not of.is_blocked
        self._pieces = DEPTH if self._is_row_major else b.let(self._strips * (DEPTH // LANES))  # of a block
        self._pieces_per_tile = b.let(ceil_div(self._pieces, maximum(rows * tiles, 1)))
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
        if self._is_row_major:
            with b.when(piece < of.depth), b.loop(0, self.columns, vectors_per_line * LANES) as column:
                locate(piece, self.first + column)
            return
        k, column = self._square(piece)
        with b.when(k < of.depth), b.loop(0, LANES, vectors_per_line if of.is_blocked else 1) as line:
            down, across = (line, 0) if of.runs_along_columns else (0, line)
            locate(k + down, self.first + column + across)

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
        with self._b.loop(self._first_piece(top), self._first_piece(top + DEPTH)) as piece:
            self._locate(piece + _PIECES_AHEAD, self._prefetch)
            (self._copy_row if self._is_row_major else self._copy_square)(piece)

    def steps(self, top: Expr, k: Expr, count: int, column: Expr) -> Iterator[list[Expr]]:
        b = self._b
        tile = b.view(address(self._frame.local, column * DEPTH + k * self._width), "float32", "tile")
        for step in range(count):
            yield [b.load(tile, step * self._width + lane) for lane in range(0, self._width, LANES)]

    def _copy_row(self, k: Expr) -> None:
        b, of, frame = self._b, self._of, self._frame
        with b.when(k < of.depth):
            for column, count in b.vectors(0, self.columns):
                value = of.right_along_columns(frame, k, self.first + column, count)
                b.store(frame.local, self._offset(k, column), value)
            # Columns that pad a tile are zeroed, because stale bits could be denormals, which are slow.
            with b.loop(ceil_div(self.columns, LANES), self._strips) as strip:
                b.store(frame.local, self._offset(k, strip * LANES), splat(0.0))

    def _copy_square(self, piece: Expr) -> None:
        b, of, frame = self._b, self._of, self._frame
        k, column = self._square(piece)
        at, column = b.let(self._offset(k, column)), b.let(self.first + column)
        height = b.let(clamp(of.depth - k, 0, LANES))
        if of.runs_along_columns:
            last = b.let(minimum(column, div(of.columns - 1, LANES) * LANES))  # the last strip fills up a tile
            with b.loop(0, height) as row:
                b.store(frame.local, at + row * self._width, of.right_along_columns(frame, k + row, last, LANES))
            return
        for start, count in b.vectors(k, k + height):
            square = [of.right_along_depth(frame, start, column + lane, count) for lane in range(LANES)]
            for row, value in enumerate(vector.transpose(b, square)):
                b.store(frame.local, at + row * self._width, value)

    def _offset(self, k: Expr, column: Expr) -> Expr:
        lane = mod(column, self._width)
        return (column - lane) * DEPTH + mod(k, DEPTH) * self._width + lane


def panels(
    of: ProductOperands, frame: TaskFrame, first: Expr, columns: Expr, width: int, rows: Expr
) -> Iterator[Panel]:
    """Write a branch for each kind that may serve these columns."""
    dtype = element_type(of.matrix)
    can_stay = of.is_in_strips and (dtype != "float16" or of.b.isa.converts_float16)
    for stays in of.b.branches(can_stay and (dtype == "float32" or rows < _ROWS_WORTH_WIDENING)):
        yield (_StoredPanel if stays else _CopiedPanel)(of, frame, first, columns, width, rows)
