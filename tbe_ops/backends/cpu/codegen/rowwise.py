"""The schedule for graphs without a reduction, whose last axis is short and known, such as an attention head.

A row is unrolled whole. Every column is then a constant, so reading other columns of the row becomes a shuffle.
"""

from tbe_ops.backends.cpu.codegen.builder import LANES, Expr, ceil_div
from tbe_ops.backends.cpu.codegen.evaluator import Evaluator, Prefetcher
from tbe_ops.backends.cpu.codegen.frame import Frame, Plan, TaskFrame, product
from tbe_ops.backends.cpu.codegen.graph import Graph, Tensor
from tbe_ops.backends.cpu.codegen.index import Index

_PREFETCH_ELEMENTS = 1024


class RowwiseSchedule:
    def __init__(self, graph: Graph) -> None:
        self._outputs = graph.outputs
        shape = str(graph.outputs[0].shape)
        self._full_size = [tensor for tensor in graph.inputs if tensor is not None and str(tensor.shape) == shape]

    def plan(self, frame: Frame) -> Plan:
        *outer, width = frame.shape(self._outputs[0])
        return Plan(frame.tasks_for(product(outer), product(outer) * width))

    def run(self, frame: TaskFrame) -> None:
        *outer, width = frame.shape(self._outputs[0])
        if not isinstance(width, int):
            raise NotImplementedError("a graph without a reduction needs a known last dimension")
        share = frame.share(product(outer), self.plan(frame).tasks)
        with frame.writing(self._outputs), frame.b.lines(outer, *share) as (line, first, last):
            # What neighbouring rows have in common, such as a token's table entries, is computed before their loop.
            common = Evaluator(frame)
            self._results(common, [*line, first], width)
            with frame.b.loop(first, last) as row:
                for tensor in self._full_size:
                    ahead = [*map(Index.of, line), Index.of(row + ceil_div(_PREFETCH_ELEMENTS, width))]
                    for start in range(0, width, LANES):
                        Prefetcher(frame).value(tensor, [*ahead, Index.ramp(start)])
                # The whole row is read before any of it is written, since an output may be an input.
                for output, start, stored in self._results(common.nested(), [*line, row], width):
                    frame.write(output, [*line, row, start], stored, min(LANES, width - start))

    def _results(self, evaluator: Evaluator, row: list[Expr], width: int) -> list[tuple[Tensor, int, Expr]]:
        return [
            (output, start, evaluator.stored(output, [*map(Index.of, row), Index.ramp(start)]))
            for output in self._outputs
            for start in range(0, width, LANES)
        ]
