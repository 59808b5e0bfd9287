"""A product with many rows, which is bound by arithmetic: `right` is packed in blocks and multiplied in register tiles.

Rows are taken a chunk at a time, in two steps: compute `left`; then each task multiplies it by a panel of columns.
`shared` holds left as [depth / _DEPTH][row][_DEPTH]. `local` holds the sums as [row][panel], then the packed block.
"""

from tbe_ops.backends.cpu.codegen import vector
from tbe_ops.backends.cpu.codegen.builder import (
    LANES,
    VECTOR_BYTES,
    Expr,
    ceil_div,
    clamp,
    div,
    maximum,
    minimum,
    mod,
    splat,
)
from tbe_ops.backends.cpu.codegen.frame import Plan, TaskFrame
from tbe_ops.backends.cpu.codegen.product_operands import ProductOperands

_TILE_ROWS = 6
_TAIL_ROWS = 2  # of the tiles that take the last few rows
_DEPTH = 384  # of a packed block; a tile's rows of `left` then fit L1
_PANEL_TILES = 4  # side by side in a packed block, which then fits L2
_UNROLL = 4  # along the depth; the loop's own instructions count when another thread shares the core
_PREFETCH_ROWS = 8
_SCRATCH_FLOATS = 5 * 2**20  # 20 MiB for a chunk of `left`, and as much for all threads' sums


class PackedProduct:
    def __init__(self, operands: ProductOperands) -> None:
        self._of, self._b = operands, operands.b
        let, threads = self._b.let, operands.threads
        # Three quarters of the registers hold the tile; the rest hold its operands.
        self._tile_vectors = max(1, self._b.isa.register_bytes * 3 // 4 // (_TILE_ROWS * VECTOR_BYTES))
        self._width = self._tile_vectors * LANES
        self._tiles = let(ceil_div(operands.columns, self._width))
        self._panels = let(minimum(ceil_div(self._tiles, _PANEL_TILES * threads) * threads, self._tiles))
        self._panel = let(ceil_div(self._tiles, self._panels) * self._width)  # the most columns that a task has
        floats_per_row = maximum(ceil_div(operands.depth, _DEPTH) * _DEPTH, self._panel * threads)
        self._chunks = let(ceil_div(operands.rows, maximum(div(_SCRATCH_FLOATS, floats_per_row), _TILE_ROWS)))
        self._chunk = let(ceil_div(operands.rows, self._chunks))
        self._padded_chunk = let(self._chunk + _TAIL_ROWS - 1)
        # Where the columns are too few to occupy the threads, the rows are shared out too.
        self._row_parts = let(clamp(div(threads, self._panels), 1, div(self._chunk, _TILE_ROWS)))
        self._tasks = let(self._panels * self._row_parts)

    def plan(self) -> Plan:
        return Plan(
            self._tasks,
            steps=2 * ceil_div(self._of.rows, self._chunk),
            shared_floats=ceil_div(self._of.depth, _DEPTH) * _DEPTH * self._padded_chunk,
            local_floats=(self._padded_chunk + _DEPTH) * self._panel,
        )

    def run(self, frame: TaskFrame) -> None:
        first_row = self._b.let(div(frame.step, 2) * self._chunk)
        rows = self._b.let(minimum(self._chunk, self._of.rows - first_row))
        for is_first_step in self._b.branches(mod(frame.step, 2) < 1):
            (self._compute_left if is_first_step else self._multiply)(frame, first_row, rows)

    def _compute_left(self, frame: TaskFrame, first_row: Expr, rows: Expr) -> None:
        b = self._b
        grid = [rows + _TAIL_ROWS - 1, b.let(maximum(ceil_div(self._of.depth, _DEPTH), 1))]
        with b.walk(grid, *frame.share(grid[0] * grid[1], self._tasks)) as (row, block):
            top, real_row = b.let(block * _DEPTH), first_row + minimum(row, rows - 1)  # the last fills up its tile
            for k, count in b.vectors(0, b.let(minimum(_DEPTH, self._of.depth - top))):
                b.store(frame.shared, self._left_at(top, row) + k, self._of.left(frame, real_row, top + k, count))

    def _multiply(self, frame: TaskFrame, first_row: Expr, rows: Expr) -> None:
        b = self._b
        first_column, last_column = frame.share(self._tiles, self._panels, mod(frame.task, self._panels))
        first_column = b.let(first_column * self._width)
        columns = b.let(minimum(last_column * self._width, self._of.columns) - first_column)
        begin, end = frame.share(ceil_div(rows, _TILE_ROWS), self._row_parts, div(frame.task, self._panels))
        begin, end = b.let(begin * _TILE_ROWS), b.let(minimum(end * _TILE_ROWS, rows))
        tail = b.let(end - mod(end - begin, _TILE_ROWS))

        with b.loop(0, maximum(self._of.depth, 1), _DEPTH) as top:  # an empty sum is still written
            depth = b.let(minimum(_DEPTH, self._of.depth - top))
            self._pack_right(frame, top, depth, first_column, columns)
            for first, last, height in ((begin, tail, _TILE_ROWS), (tail, end, _TAIL_ROWS)):
                with b.loop(first, last, height) as row:
                    with b.loop(0, columns, self._width) as column:
                        self._multiply_tile(frame, top, depth, row, height, column)
                    with b.when(top + depth >= self._of.depth), b.loop(row, minimum(row + height, end)) as done:
                        for column, count in b.vectors(0, columns):
                            sums = b.load(frame.local, done * self._panel + column)
                            self._of.write(frame, first_row + done, first_column + column, sums, count)

    def _pack_right(self, frame: TaskFrame, top: Expr, depth: Expr, first_column: Expr, columns: Expr) -> None:
        b, of = self._b, self._of

        def pack(k: Expr, column: Expr, value: Expr) -> None:
            lane = mod(column, self._width)
            b.store(frame.local, self._packed_at(column - lane) + k * self._width + lane, value)

        # Columns that pad a tile are zeroed, because stale bits could be denormals, which are slow.
        padding = ceil_div(columns, LANES) * LANES, ceil_div(columns, self._width) * self._width
        with b.loop(*padding, LANES) as column, b.loop(0, depth) as k:
            pack(k, column, splat(0.0))
        if not of.runs_along_columns:
            with b.loop(0, columns, LANES) as column:
                for k, count in b.vectors(0, depth):
                    block = []
                    for lane in range(LANES):
                        of.prefetch_right(frame, top + k, first_column + column + lane + LANES)
                        block.append(of.right_along_depth(frame, top + k, first_column + column + lane, count))
                    for lane, transposed in enumerate(vector.transpose(b, block)):
                        pack(k + lane, column, transposed)
        elif of.is_blocked:
            for column, count in b.vectors(0, columns):
                with b.loop(0, depth) as k:
                    pack(k, column, of.right_along_columns(frame, top + k, first_column + column, count))
        else:
            with b.loop(0, depth) as k:
                for column, count in b.vectors(0, columns):
                    of.prefetch_right(frame, top + k + _PREFETCH_ROWS, first_column + column)
                    pack(k, column, of.right_along_columns(frame, top + k, first_column + column, count))

    def _multiply_tile(self, frame: TaskFrame, top: Expr, depth: Expr, row: Expr, height: int, column: Expr) -> None:
        b, vectors = self._b, self._tile_vectors
        sums_at = [(row + i) * self._panel + column + j * LANES for i in range(height) for j in range(vectors)]
        tile = b.variables(len(sums_at))
        for cell, offset in enumerate(sums_at):
            b.assign(tile, cell, splat(0.0))
            b.prefetch(frame.local, offset)
        left_at, right_at = b.let(self._left_at(top, row)), b.let(self._packed_at(column))

        def add_products(k: Expr) -> None:
            right = [b.load(frame.local, right_at + k * self._width + j * LANES) for j in range(vectors)]
            for i in range(height):
                left = b.let(splat(b.read(frame.shared, left_at + k + i * _DEPTH)))
                for j in range(vectors):
                    b.assign(
                        tile, i * vectors + j, self._of.multiply_add(left, right[j], b.read(tile, i * vectors + j))
                    )

        rest = b.let(depth - mod(depth, _UNROLL))
        with b.loop(0, rest, _UNROLL) as k:
            for step in range(_UNROLL):
                if step % 2 == 0:  # the next rows; two steps of a tile use less than a cache line
                    b.prefetch(frame.shared, left_at + (_DEPTH + k + step) * height)
                add_products(k + step)
        with b.loop(rest, depth) as k:
            add_products(k)
        for continues in b.branches(top > 0):
            for cell, offset in enumerate(sums_at):
                total = b.read(tile, cell)
                b.store(frame.local, offset, total + b.load(frame.local, offset) if continues else total)

    def _left_at(self, top: Expr, row: Expr) -> Expr:
        return top * self._padded_chunk + row * _DEPTH

    def _packed_at(self, tile_column: Expr) -> Expr:
        """The block is [tile][k][column], the order in which the tiles read it."""
        return self._padded_chunk * self._panel + tile_column * _DEPTH
