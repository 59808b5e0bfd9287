"""A product with few rows, which is bound by reading `right`. Each task reads one stretch of it, in memory order.

Three steps: compute `left`; sum over parts of the depth; add the parts and finish.
`shared` holds left as [row][depth], then the sums as [part][row][column].
"""

from collections.abc import Iterator

from tbe_ops.backends.cpu.codegen import vector
from tbe_ops.backends.cpu.codegen.builder import LANES, VECTOR_BYTES, Expr, ceil_div, clamp, div, minimum, mod, splat
from tbe_ops.backends.cpu.codegen.frame import Plan, TaskFrame
from tbe_ops.backends.cpu.codegen.product_operands import ProductOperands

_MAX_STREAMS = 8
_STRIPS = 4  # of a blocked matrix that are read side by side
_PANEL_COLUMNS = 4096  # whose sums stay near L1
_MAX_PARTS = 8
_PART_DEPTH = 128  # the least that is worth a set of sums
_SUM_FLOATS = 2**20
_BLOCK = 1024  # products summed on their own before they join the total, which bounds the rounding error


class StreamedProduct:
    def __init__(self, operands: ProductOperands) -> None:
        self._of, self._b = operands, operands.b
        let = self._b.let
        # Rows of `right` that are read side by side. A vector of each must fit half of the registers.
        self._streams = min(_MAX_STREAMS, self._b.isa.register_bytes // 2 // VECTOR_BYTES)
        self._depth, self._columns = (let(ceil_div(size, LANES) * LANES) for size in (operands.depth, operands.columns))
        # Threads that shared out the columns of a row-major matrix would each use only some of their cache's sets.
        # The parts depend on the sizes alone, so the result is the same for any number of threads.
        self._parts: Expr = 1
        if operands.runs_along_columns:
            affordable = div(_SUM_FLOATS, operands.rows * self._columns)
            self._parts = let(clamp(minimum(div(operands.depth, _PART_DEPTH), affordable), 1, _MAX_PARTS))
        # A blocked matrix has the same parts, and so the same result, but one task sums all those of its columns.
        self._parts_per_task = self._parts if operands.is_blocked else 1
        tasks_down = let(div(self._parts, self._parts_per_task))
        for_threads = ceil_div(operands.threads, tasks_down)
        self._panels = let(clamp(for_threads, ceil_div(self._columns, _PANEL_COLUMNS), div(self._columns, LANES)))
        self._tasks = let(tasks_down * self._panels)

    def plan(self) -> Plan:
        return Plan(self._tasks, steps=3, shared_floats=self._sums_at(self._parts, 0, 0))

    def run(self, frame: TaskFrame) -> None:
        for step, stage in enumerate((self._compute_left, self._sum_part, self._finish)):
            with self._b.when(frame.step.equal(step)):
                stage(frame)

    def _compute_left(self, frame: TaskFrame) -> None:
        begin, end = frame.share_of_vectors(self._of.depth, self._tasks)
        with self._b.loop(0, self._of.rows) as row:
            for k, count in self._b.vectors(begin, end):
                self._b.store(frame.shared, row * self._depth + k, self._of.left(frame, row, k, count))

    def _sum_part(self, frame: TaskFrame) -> None:
        b, part = self._b, self._b.let(div(frame.task, self._panels))
        columns = frame.share_of_vectors(self._of.columns, self._panels, mod(frame.task, self._panels))
        depth = frame.share_of_vectors(self._of.depth, self._parts, part)
        with b.loop(0, self._parts_per_task * self._of.rows) as row, b.loop(*columns, LANES) as column:
            b.store(frame.shared, self._sums_at(part, row, column), splat(0.0))
        if not self._of.runs_along_columns:
            with b.loop(*columns, self._streams) as column, b.loop(0, self._of.rows) as row:
                self._add_dot_products(frame, row, column)
        elif self._of.is_blocked:
            with b.loop(*columns, _STRIPS * LANES) as first, b.loop(0, self._parts) as part:
                last = b.let(minimum(first + _STRIPS * LANES, columns[1]))
                for k, streams in self._row_groups(*frame.share_of_vectors(self._of.depth, self._parts, part)):
                    with b.loop(first, last, LANES) as column:  # a block has all 16 columns
                        self._add_scaled_rows(frame, part, k, streams, column, LANES)
        else:
            for has_one_row in b.branches(self._of.rows < 2):
                for k, streams in self._row_groups(*depth):
                    if has_one_row:
                        self._add_scaled_rows_to_one(frame, part, k, streams, columns)
                    else:
                        for column, count in b.vectors(*columns):
                            self._add_scaled_rows(frame, part, k, streams, column, count)

    def _row_groups(self, begin: Expr, end: Expr) -> Iterator[tuple[Expr, int]]:
        rest = self._b.let(end - mod(end - begin, self._streams))
        for first, last, streams in ((begin, rest, self._streams), (rest, end, 1)):
            with self._b.loop(first, last, streams) as k:
                yield self._b.let(div(k, streams) * streams), streams  # the same k, visibly aligned

    def _add_scaled_rows(self, frame: TaskFrame, part: Expr, k: Expr, streams: int, column: Expr, count: Expr) -> None:
        b = self._b
        right = [self._of.right_along_columns(frame, k + stream, column, count) for stream in range(streams)]
        if not self._of.is_blocked:  # whose strips the CPU's own prefetcher follows better
            for stream in range(streams):
                self._of.prefetch_right(frame, k + streams + stream, column)
        with b.loop(0, self._of.rows) as row:
            self._accumulate(frame, self._sums_at(part, row, column), self._scales(frame, row, k, streams), right)

    def _add_scaled_rows_to_one(
        self, frame: TaskFrame, part: Expr, k: Expr, streams: int, columns: tuple[Expr, Expr]
    ) -> None:
        """Decoding. The scales stay in registers, and the CPU's own prefetcher keeps up with so plain a loop."""
        left = self._scales(frame, 0, k, streams)
        for column, count in self._b.vectors(*columns):
            right = [self._of.right_along_columns(frame, k + stream, column, count) for stream in range(streams)]
            self._accumulate(frame, self._sums_at(part, 0, column), left, right)

    def _scales(self, frame: TaskFrame, row: Expr, k: Expr, streams: int) -> list[Expr]:
        return [splat(self._b.read(frame.shared, row * self._depth + k + stream)) for stream in range(streams)]

    def _accumulate(self, frame: TaskFrame, at: Expr, left: list[Expr], right: list[Expr]) -> None:
        total = left[0] * right[0]
        for factors in zip(left[1:], right[1:], strict=True):
            total = vector.fma(*factors, total)
        self._b.store(frame.shared, at, total + self._b.load(frame.shared, at))

    def _add_dot_products(self, frame: TaskFrame, row: Expr, column: Expr) -> None:
        b = self._b
        with b.loop(0, self._of.depth, _BLOCK * LANES) as top:
            totals = b.variables(self._streams)
            for stream in range(self._streams):
                b.assign(totals, stream, splat(0.0))
            for k, count in b.vectors(top, b.let(minimum(top + _BLOCK * LANES, self._of.depth))):
                left = b.load(frame.shared, row * self._depth + k)
                for stream in range(self._streams):
                    right = self._of.right_along_depth(frame, k, column + stream, count)
                    self._of.prefetch_right(frame, k, column + self._streams + stream)
                    b.assign(totals, stream, vector.fma(left, right, b.read(totals, stream)))
            for stream in range(self._streams):
                total = vector.shuffle([vector.fold_lanes(b, b.read(totals, stream))], [0])
                at = self._sums_at(0, row, column + stream)
                b.assign(frame.shared, at, total + b.read(frame.shared, at))

    def _finish(self, frame: TaskFrame) -> None:
        b, columns = self._b, frame.share_of_vectors(self._of.columns, self._tasks)
        with b.loop(0, self._of.rows) as row:
            for column, count in b.vectors(*columns):
                total = b.variables(1)
                b.assign(total, 0, splat(0.0))
                with b.loop(0, self._parts) as part:
                    b.assign(total, 0, b.read(total, 0) + b.load(frame.shared, self._sums_at(part, row, column)))
                self._of.write(frame, row, column, b.read(total, 0), count)

    def _sums_at(self, part: Expr, row: Expr, column: Expr) -> Expr:
        return self._of.rows * self._depth + (part * self._of.rows + row) * self._columns + column
