"""The schedule for a matrix product with element-wise producers and consumers: out = f(Σk left[m, k] · right[k, n]).

`left` is computed once, into a float32 buffer that all tasks share. The row count then picks one of two paths.
"""

from tbe_ops.backends.cpu.codegen.builder import choose
from tbe_ops.backends.cpu.codegen.frame import Frame, Plan, TaskFrame
from tbe_ops.backends.cpu.codegen.graph import Graph
from tbe_ops.backends.cpu.codegen.product_operands import Operands, packable
from tbe_ops.backends.cpu.codegen.product_packed import PackedProduct
from tbe_ops.backends.cpu.codegen.product_streamed import StreamedProduct
from tbe_ops.emulator.apache_tvm import tirx

_FEW_ROWS = 10  # up to here, packing `right` costs more than it saves


def is_product(graph: Graph) -> bool:
    """One sum, of the products of two tensors."""
    if len(graph.reductions) != 1:
        return False
    reduction = graph.reductions[0].op
    return isinstance(reduction.body[0].source[0], tirx.Mul) and len(reduction.input_tensors) == 2


class ProductSchedule:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def plan(self, frame: Frame) -> Plan:
        operands = Operands(self._graph, frame)
        plans = StreamedProduct(operands).plan(), PackedProduct(packable(self._graph, frame)).plan()
        fields = zip(*(vars(plan).values() for plan in plans), strict=True)
        return Plan(*(choose(operands.rows <= _FEW_ROWS, *pair) for pair in fields))

    def run(self, frame: TaskFrame) -> None:
        operands = Operands(self._graph, frame)
        for few in frame.b.branches(operands.rows <= _FEW_ROWS):
            path = StreamedProduct(operands) if few else PackedProduct(packable(self._graph, frame))
            path.run(frame)
