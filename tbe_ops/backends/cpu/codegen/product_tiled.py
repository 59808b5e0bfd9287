"""A product with many rows, which is bound by arithmetic: blocks of `right` are multiplied in register tiles.

Rows are taken a chunk at a time, in two steps: compute `left`; then each task multiplies it by a panel of columns.
`shared` holds left as [block][row / 6][k / 4][6][4], so that a tile reads one stream with short instructions.
`local` holds a block of `right`, then the sums as [row][panel].
"""

from tbe_ops.backends.cpu.codegen.builder import (
    LANES,
    VECTOR_BYTES,
    Expr,
    address,
    ceil_div,
    choose,
    clamp,
    div,
    maximum,
    minimum,
    mod,
    splat,
)
from tbe_ops.backends.cpu.codegen.frame import Plan, TaskFrame
from tbe_ops.backends.cpu.codegen.product_operands import ProductOperands
from tbe_ops.backends.cpu.codegen.product_panels import DEPTH, UNROLL, Panel, panels

_TILE_ROWS = 6
_TAIL_ROWS = 2  # of the tiles that take the last few rows
_PANEL_TILES = 6  # side by side in a block, which then fits L2 along with the next one
_SCRATCH_FLOATS = 5 * 2**20  # 20 MiB for a chunk of `left`, and as much for all threads' sums


class TiledProduct:
    def __init__(self, operands: ProductOperands) -> None:
        self._of, self._b = operands, operands.b
        let, threads = self._b.let, operands.threads
        # Three quarters of the registers hold the tile; the rest hold its operands.
        self._tile_vectors = max(1, self._b.isa.register_bytes * 3 // 4 // (_TILE_ROWS * VECTOR_BYTES))
        self._width = self._tile_vectors * LANES
        self._tiles = let(ceil_div(operands.columns, self._width))
        self._panels = let(minimum(ceil_div(self._tiles, _PANEL_TILES * threads) * threads, self._tiles))
        self._panel = let(ceil_div(self._tiles, self._panels) * self._width)  # the most columns that a task has
        floats_per_row = maximum(ceil_div(operands.depth, DEPTH) * DEPTH, self._panel * threads)
        self._chunks = let(ceil_div(operands.rows, maximum(div(_SCRATCH_FLOATS, floats_per_row), _TILE_ROWS)))
        self._chunk = let(ceil_div(operands.rows, self._chunks))
        self._padded_chunk = let(ceil_div(self._chunk, _TILE_ROWS) * _TILE_ROWS)
        # Where the columns are too few to occupy the threads, the rows are shared out too.
        self._row_parts = let(clamp(div(threads, self._panels), 1, div(self._chunk, _TILE_ROWS)))
        # Each thread's last panel is two tasks, so that a faster core can relieve a slower one near the end.
        self._halves = let(choose(self._tiles >= 2 * self._panels, minimum(threads - 1, 1), 0))  # 1 if so
        self._tasks_across = let(self._panels + self._halves * threads)
        self._tasks = let(self._tasks_across * self._row_parts)

    def plan(self) -> Plan:
        return Plan(
            self._tasks,
            steps=2 * ceil_div(self._of.rows, self._chunk),
            shared_floats=ceil_div(self._of.depth, DEPTH) * DEPTH * self._padded_chunk,
            local_floats=(self._padded_chunk + DEPTH) * self._panel,
        )

    def run(self, frame: TaskFrame) -> None:
        first_row = self._b.let(div(frame.step, 2) * self._chunk)
        rows = self._b.let(minimum(self._chunk, self._of.rows - first_row))
        for is_first_step in self._b.branches(mod(frame.step, 2) < 1):
            (self._compute_left if is_first_step else self._multiply)(frame, first_row, rows)

    def _compute_left(self, frame: TaskFrame, first_row: Expr, rows: Expr) -> None:
        b = self._b
        grid = [b.let(ceil_div(rows, _TILE_ROWS)), b.let(maximum(ceil_div(self._of.depth, DEPTH), 1))]
        with b.walk(grid, *frame.share(grid[0] * grid[1], self._tasks)) as (tile, block):
            top, begin = b.let(block * DEPTH), b.let(tile * _TILE_ROWS)
            with b.loop(begin, minimum(begin + _TILE_ROWS, ceil_div(rows, _TAIL_ROWS) * _TAIL_ROWS)) as row:
                real_row = b.let(first_row + minimum(row, rows - 1))  # the last fills up its tile
                at = b.let(self._left_at(top, begin, row - begin))
                for k, count in b.vectors(0, b.let(minimum(DEPTH, self._of.depth - top))):
                    self._of.prefetch_left(frame, real_row, top + k + DEPTH)
                    b.prefetch(frame.shared, self._left_at(top + DEPTH, row, 0) + k)  # the six rows share it
                    value = self._of.left(frame, real_row, top + k, count)
                    b.store_apart(frame.shared, at + k * _TILE_ROWS, value, UNROLL, UNROLL * _TILE_ROWS)

    def _multiply(self, frame: TaskFrame, first_row: Expr, rows: Expr) -> None:
        b = self._b
        first_column, last_column = self._tiles_of(frame, b.let(mod(frame.task, self._tasks_across)))
        first_column = b.let(first_column * self._width)
        columns = b.let(minimum(last_column * self._width, self._of.columns) - first_column)
        begin, end = frame.share(ceil_div(rows, _TILE_ROWS), self._row_parts, div(frame.task, self._tasks_across))
        begin, end = b.let(begin * _TILE_ROWS), b.let(minimum(end * _TILE_ROWS, rows))
        for right in panels(self._of, frame, first_column, columns, self._width, ceil_div(end - begin, _TILE_ROWS)):
            self._multiply_panel(frame, right, first_row, begin, end)

    def _tiles_of(self, frame: TaskFrame, task: Expr) -> tuple[Expr, Expr]:
        """The range of tiles across that falls to a task."""
        b = self._b
        last = b.let(maximum(div(self._panels, self._of.threads) - 1, 0))  # of a thread's panels
        thread, own = (b.let(part(task, last + 1 + self._halves)) for part in (div, mod))
        begin, end = frame.share(self._tiles, self._panels, thread * (last + 1) + minimum(own, last))
        first, stop = frame.share(end - begin, choose(own < last, 1, 1 + self._halves), maximum(own - last, 0))
        return begin + first, begin + stop

    def _multiply_panel(self, frame: TaskFrame, right: Panel, first_row: Expr, begin: Expr, end: Expr) -> None:
        b, first_column, columns = self._b, right.first, right.columns
        with b.loop(0, maximum(self._of.depth, 1), DEPTH) as top:  # an empty sum is still written
            right.start_block(top)
            is_last_block = top + DEPTH >= self._of.depth
            with b.loop(begin, end, _TILE_ROWS) as row:
                with b.loop(0, columns, self._width) as column:
                    right.start_tile(top)
                    with b.when(is_last_block), b.loop(row, row + _TILE_ROWS) as done:
                        for lane in range(0, self._width, LANES):
                            self._of.prefetch_result(frame, first_row + done, first_column + column + lane)
                    for is_whole in b.branches(end - row > _TILE_ROWS - _TAIL_ROWS):
                        height = _TILE_ROWS if is_whole else _TAIL_ROWS
                        with b.loop(0, 1 if is_whole else end - row, height) as above:
                            self._multiply_tile(frame, right, top, row, above, height, column)
                with b.when(is_last_block), b.loop(row, minimum(row + _TILE_ROWS, end)) as done:
                    for column, count in b.vectors(0, columns):
                        sums = b.load(frame.local, self._sums_at(done, column))
                        self._of.write(frame, first_row + done, first_column + column, sums, count)

    def _multiply_tile(
        self, frame: TaskFrame, right: Panel, top: Expr, row: Expr, above: Expr, height: int, column: Expr
    ) -> None:
        """`height` rows, after skipping `above` of the six from `row`."""
        b, vectors = self._b, self._tile_vectors
        sums_at = [self._sums_at(row + above + i, column + j * LANES) for i in range(height) for j in range(vectors)]
        tile = b.variables(len(sums_at))
        for cell, offset in enumerate(sums_at):
            b.assign(tile, cell, splat(0.0))
            b.prefetch(frame.local, offset)
        left_at = b.let(self._left_at(top, row, above))
        # The tiles of these rows share the prefetching of the next ones.
        pace = b.let(ceil_div(height * self._width, right.columns))
        ahead = b.let(left_at + (height + div(column, self._width) * pace) * DEPTH)

        def add_products(k: Expr, at: Expr, steps: int) -> None:
            lefts = b.view(address(frame.shared, left_at + at), "float32", "left")
            for step, factors in enumerate(right.steps(top, k, steps, column)):
                for i in range(height):
                    left = b.let(splat(b.read(lefts, step + i * UNROLL)))
                    for cell, factor in enumerate(factors, i * vectors):
                        b.assign(tile, cell, self._of.multiply_add(left, factor, b.read(tile, cell)))

        depth = b.let(minimum(DEPTH, self._of.depth - top))
        rest = b.let(depth - mod(depth, UNROLL))
        with b.loop(0, rest, UNROLL) as k:
            b.prefetch(frame.shared, ahead + k * pace)
            right.prefetch(k)
            add_products(k, k * _TILE_ROWS, UNROLL)
        with b.loop(rest, depth) as k:
            add_products(k, rest * _TILE_ROWS + k - rest, 1)
        for continues in b.branches(top > 0):
            for cell, offset in enumerate(sums_at):
                total = b.read(tile, cell)
                b.store(frame.local, offset, total + b.load(frame.local, offset) if continues else total)

    def _sums_at(self, row: Expr, column: Expr) -> Expr:
        return (DEPTH + row) * self._panel + column

    def _left_at(self, top: Expr, row: Expr, above: Expr) -> Expr:
        return top * self._padded_chunk + row * DEPTH + above * UNROLL
