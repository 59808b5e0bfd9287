"""The schedule for a matrix product with element-wise producers and consumers: out = f(Σk left[m, k] · right[k, n]).

`left` is computed once, into a float32 buffer that all tasks share. The row count then picks one of two paths.
"""

from tbe_ops.backends.cpu.codegen.alignment import Alignment
from tbe_ops.backends.cpu.codegen.builder import LANES, Expr, choose, int64
from tbe_ops.backends.cpu.codegen.frame import Frame, Plan, TaskFrame
from tbe_ops.backends.cpu.codegen.graph import (
    Graph,
    combiner,
    element_type,
    is_constant,
    is_placeholder,
    is_tensor_read,
    parts,
    term,
)
from tbe_ops.backends.cpu.codegen.product_operands import ProductOperands, densest
from tbe_ops.backends.cpu.codegen.product_streamed import StreamedProduct
from tbe_ops.backends.cpu.codegen.product_tiled import TiledProduct
from tbe_ops.emulator.apache_tvm import tirx
from tbe_ops.emulator.tbe.graph import same_shape

_FEW_ROWS = 10  # up to here, copying `right` for the tiles costs more than it saves


class ProductSchedule:
    @classmethod
    def accepting(cls, graph: Graph) -> "ProductSchedule | None":
        """One float32 sum of left[m, k] · right, where `right` is an input, and one output that is aligned with it."""
        if len(graph.reductions) != 1 or len(graph.outputs) != 1:
            return None
        (total,), (output,) = graph.reductions, graph.outputs
        if (combiner(total), type(term(total)), element_type(total)) != (tirx.Add, tirx.Mul, "float32"):
            return None
        if (len(total.shape), len(total.op.reduce_axis)) != (2, 1):
            return None
        (m, n), (k,), left, right = total.op.axis, total.op.reduce_axis, term(total).a, term(total).b
        result = Alignment(total.shape)
        fits = (
            is_constant(k.dom.min, 0)
            and result.place(total, (0, 1))
            and result.place_output(output, [])
            and Alignment([total.shape[0], k.dom.extent]).place_reads(left, {m.var: 0, k.var: 1})
            and not any(part.same_as(n.var) for part in parts(left))
            and _is_stored_matrix(right, k, n)
        )
        return cls(graph) if fits else None

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def plan(self, frame: Frame) -> Plan:
        operands = ProductOperands(self._graph, frame)
        plans = StreamedProduct(operands).plan(), TiledProduct(densest(self._graph, frame)).plan()
        fields = zip(*(vars(plan).values() for plan in plans), strict=True)
        return Plan(*(choose(operands.rows <= _FEW_ROWS, *pair) for pair in fields))

    def run(self, frame: TaskFrame) -> None:
        operands = ProductOperands(self._graph, frame)
        for few in frame.b.branches(operands.rows <= _FEW_ROWS):
            path = StreamedProduct(operands) if few else TiledProduct(densest(self._graph, frame))
            path.run(frame)


def _is_stored_matrix(factor: Expr, k: Expr, n: Expr) -> bool:
    """Whether it reads an input as [k, n] or [n, k], or in FRACTAL_NZ's blocks of either."""
    read = factor.value if isinstance(factor, tirx.Cast) else factor
    if not is_tensor_read(read) or not is_placeholder(read.args[0]):
        return False
    matrix, *indices = read.args
    for row, column in ((k, n), (n, k)):
        if same_shape(indices, [row.var, column.var]):
            return same_shape(matrix.shape, [row.dom.extent, column.dom.extent])
        if same_shape(indices, [column.var // LANES, row.var // LANES, row.var % LANES, column.var % LANES]):
            return same_shape(list(matrix.shape)[2:], [int64(LANES)] * 2)
    return False
