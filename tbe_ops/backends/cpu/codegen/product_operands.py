"""A product's two factors and its result, a vector at a time."""

from collections.abc import Callable
from functools import partial

from tbe_ops.backends.cpu.codegen import vector
from tbe_ops.backends.cpu.codegen.builder import (
    LANES,
    VECTOR,
    Expr,
    ceil_div,
    choose,
    clamp,
    div,
    dtype_of,
    minimum,
    mod,
)
from tbe_ops.backends.cpu.codegen.evaluator import Evaluator, Prefetcher
from tbe_ops.backends.cpu.codegen.frame import Frame, TaskFrame
from tbe_ops.backends.cpu.codegen.graph import Graph, is_float, key
from tbe_ops.backends.cpu.codegen.index import Index
from tbe_ops.emulator.apache_tvm import tirx

_PRODUCTS_WORTH_A_THREAD = 2**18
_PRODUCTS_PER_LOAD = 8  # what reading an element of `right` costs


class ProductOperands:
    """Vectors start at multiples of 16, and their lanes past `count` are zero."""

    def __init__(self, graph: Graph, frame: Frame) -> None:
        (self._output,) = graph.outputs
        (self._sum,) = graph.reductions
        term, (depth_axis,) = self._sum.op.body[0].source[0], self._sum.op.reduce_axis
        self._left, self._right = term.a, term.b
        self._m, self._n, self._k = (axis.var for axis in (*self._sum.op.axis, depth_axis))
        self.b = frame.b
        self.rows, self.columns = frame.shape(self._sum)
        self.depth = frame.size(depth_axis.dom.extent)
        work = (self.rows + _PRODUCTS_PER_LOAD) * self.depth * self.columns
        self.threads = self.b.let(clamp(div(work, _PRODUCTS_WORTH_A_THREAD), 1, frame.threads))

        # Whether `right` is contiguous along its columns or else along the depth, and whether only within blocks.
        self.runs_along_columns = self._can_load_along_columns(TaskFrame(graph, self.b.isa))
        self.matrix = (self._right.value if isinstance(self._right, tirx.Cast) else self._right).args[0]
        self.is_blocked = len(self.matrix.shape) > 2
        # Whether it is floats stored as [columns / 16][depth][16], the order in which a register tile reads them.
        self.is_in_strips = self.is_blocked and self.runs_along_columns and is_float(self.matrix)

    def left(self, frame: TaskFrame, row: Expr, k: Expr, count: Expr) -> Expr:
        return self._vector(Evaluator(frame, count), self._left, (self._m, row), (self._k, k))

    def prefetch_left(self, frame: TaskFrame, row: Expr, k: Expr) -> None:
        self._vector(Prefetcher(frame), self._left, (self._m, row), (self._k, k))

    def right_along_columns(self, frame: TaskFrame, k: Expr, column: Expr, count: Expr) -> Expr:
        return self._vector(Evaluator(frame, count), self._right, (self._k, k), (self._n, column))

    def right_along_depth(self, frame: TaskFrame, k: Expr, column: Expr, count: Expr) -> Expr:
        """A column past the last repeats the last."""
        return self._vector(
            Evaluator(frame, count), self._right, (self._n, minimum(column, self.columns - 1)), (self._k, k)
        )

    def locate_right(self, frame: TaskFrame, k: Expr, column: Expr, found: Callable[[Expr], None]) -> None:
        """Pass on the offset in `matrix` of each load that the vector from here takes. It may lie outside."""
        row, column = (k, column) if self.runs_along_columns else (column, k)
        blocked = [div(column, LANES), 0, row, mod(column, LANES)]
        found(frame.offset(self.matrix, blocked if self.is_blocked else [row, column]))

    def prefetch_right(self, frame: TaskFrame, k: Expr, column: Expr) -> None:
        self.locate_right(frame, k, column, partial(self.b.prefetch, frame.buffer(self.matrix)))

    def multiply_add(self, left: Expr, right: Expr, total: Expr) -> Expr:
        return vector.fma(left, right, total)

    def prefetch_result(self, frame: TaskFrame, row: Expr, column: Expr) -> None:
        self.b.prefetch(frame.buffer(self._output), frame.offset(self._output, [row, column]))

    def write(self, frame: TaskFrame, row: Expr, column: Expr, sums: Expr, count: Expr) -> None:
        """Take finished sums through the rest of the graph."""
        row, column = self.b.let(row), self.b.let(column)
        evaluator = Evaluator(frame, count, {key(self._sum): lambda: sums})
        stored = evaluator.stored(self._output, [Index.of(row), Index.ramp(column)])
        frame.write(self._output, [row, column], stored, count)

    def _vector(self, evaluator: Evaluator, factor: Expr, fixed: tuple[Expr, Expr], running: tuple[Expr, Expr]) -> Expr:
        bindings = {fixed[0]: Index.of(self.b.let(fixed[1])), running[0]: Index.ramp(self.b.let(running[1]))}
        return evaluator.plus(None, factor, bindings)

    def _can_load_along_columns(self, trial: TaskFrame) -> bool:
        try:
            ProductOperands.right_along_columns(self, trial, tirx.Var("k", "int64"), tirx.Var("n", "int64"), LANES)
        except NotImplementedError:
            return False
        return True


class PairedOperands(ProductOperands):
    """bfloat16 factors with two neighbours along the depth in each lane, which some CPUs multiply at twice the rate."""

    def __init__(self, graph: Graph, frame: Frame) -> None:
        super().__init__(graph, frame)
        self._elements, self.depth = self.depth, self.b.let(ceil_div(self.depth, 2))
        self.is_in_strips = False

    def left(self, frame: TaskFrame, row: Expr, k: Expr, count: Expr) -> Expr:
        return self._neighbours(partial(super().left, frame, row), k)

    def prefetch_left(self, frame: TaskFrame, row: Expr, k: Expr) -> None:
        super().prefetch_left(frame, row, 2 * k)

    def right_along_columns(self, frame: TaskFrame, k: Expr, column: Expr, count: Expr) -> Expr:
        second = super().right_along_columns(
            frame, 2 * k + 1, column, self.b.let(choose(2 * k + 1 < self._elements, count, 0))
        )
        return vector.pair(super().right_along_columns(frame, 2 * k, column, count), second)

    def right_along_depth(self, frame: TaskFrame, k: Expr, column: Expr, count: Expr) -> Expr:
        load = super().right_along_depth
        return self._neighbours(lambda start, lanes: load(frame, start, column, lanes), k)

    def locate_right(self, frame: TaskFrame, k: Expr, column: Expr, found: Callable[[Expr], None]) -> None:
        for second in (0, 1 if self.runs_along_columns else LANES):
            super().locate_right(frame, 2 * k + second, column, found)

    def multiply_add(self, left: Expr, right: Expr, total: Expr) -> Expr:
        return self.b.call(VECTOR, "add_pair_products", left, right, total)

    def _neighbours(self, load: Callable[[Expr, Expr], Expr], k: Expr) -> Expr:
        halves = [load(start, self.b.let(clamp(self._elements - start, 0, LANES))) for start in (2 * k, 2 * k + LANES)]
        return vector.pair(*(vector.shuffle(halves, range(first, 2 * LANES, 2)) for first in (0, 1)))


def densest(graph: Graph, frame: Frame) -> ProductOperands:
    """The operands in the densest form that this CPU multiplies."""
    term = graph.reductions[0].op.body[0].source[0]
    are_narrow = all(
        isinstance(factor, tirx.Cast) and dtype_of(factor.value) == "bfloat16" for factor in (term.a, term.b)
    )
    return (PairedOperands if are_narrow and frame.b.isa.has_bfloat16 else ProductOperands)(graph, frame)
