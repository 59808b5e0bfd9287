"""The schedule for element-wise graphs with broadcasts. Tasks share out the vectors, so one long row is enough."""

from tbe_ops.backends.cpu.codegen.alignment import Alignment
from tbe_ops.backends.cpu.codegen.builder import LANES, Expr, ceil_div, minimum, mod
from tbe_ops.backends.cpu.codegen.evaluator import Evaluator, Prefetcher
from tbe_ops.backends.cpu.codegen.frame import Frame, Plan, TaskFrame, product
from tbe_ops.backends.cpu.codegen.graph import Graph, Tensor, is_placeholder, upstream
from tbe_ops.backends.cpu.codegen.index import Index

_PAIR = 2 * LANES  # two 16-bit vectors fill a cache line, which a streaming store should finish in one go
_PREFETCH_ELEMENTS = 512


class ElementwiseSchedule:
    @classmethod
    def accepting(cls, graph: Graph) -> "ElementwiseSchedule | None":
        """Aligned graphs without a reduction, whose outputs have one shape."""
        alignment = Alignment(graph.outputs[0].shape)
        if graph.reductions or not all(alignment.place_output(output, []) for output in graph.outputs):
            return None
        return cls(graph.outputs, [t for t in upstream(graph.outputs) if is_placeholder(t) and alignment.is_full(t)])

    def __init__(self, outputs: list[Tensor], full_inputs: list[Tensor]) -> None:
        self._outputs, self._full_inputs = outputs, full_inputs

    def plan(self, frame: Frame) -> Plan:
        return Plan(frame.tasks_for(product(self._pairs(frame)), product(frame.shape(self._outputs[0]))))

    def run(self, frame: TaskFrame) -> None:
        b, pairs, width = frame.b, self._pairs(frame), frame.shape(self._outputs[0])[-1]
        share = frame.share(product(pairs), self.plan(frame).tasks)
        with frame.writing(self._outputs), b.lines(pairs, *share) as (row, first, last):
            end = b.let(minimum(last * _PAIR, width))
            rest = b.let(end - mod(end, _PAIR))
            with b.loop(first * _PAIR, rest, _PAIR) as start:
                starts = [start, b.let(start + LANES)]
                for tensor in self._full_inputs:
                    for each in starts:
                        Prefetcher(frame).value(tensor, _indices(row, each + _PREFETCH_ELEMENTS))
                self._write(frame, row, starts, LANES)
            for start, count in b.vectors(rest, end):
                self._write(frame, row, [start], count)

    def _pairs(self, frame: Frame) -> list[Expr]:
        *outer, width = frame.shape(self._outputs[0])
        return [*outer, frame.b.let(ceil_div(width, _PAIR))]

    def _write(self, frame: TaskFrame, row: list[Expr], starts: list[Expr], count: Expr) -> None:
        """Every output is computed before one is written, since it may be an input."""
        evaluator = Evaluator(frame, count)
        results = [
            (output, start, evaluator.stored(output, _indices(row, start)))
            for output in self._outputs
            for start in starts
        ]
        for output, start, stored in results:
            frame.write(output, [*row, start], stored, count)


def _indices(row: list[Expr], start: Expr) -> list[Index]:
    return [*map(Index.of, row), Index.ramp(start)]
