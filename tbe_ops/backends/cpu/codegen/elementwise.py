"""The schedule for element-wise graphs with broadcasts. Tasks share out the vectors, so one long row is enough."""

from functools import partial

from tbe_ops.backends.cpu.codegen.alignment import Alignment
from tbe_ops.backends.cpu.codegen.builder import LANES, Buffer, Expr, ceil_div, div, minimum, mod
from tbe_ops.backends.cpu.codegen.evaluator import Evaluator, Prefetcher
from tbe_ops.backends.cpu.codegen.frame import Frame, Plan, TaskFrame, product
from tbe_ops.backends.cpu.codegen.graph import (
    Graph,
    Tensor,
    TensorKey,
    element_type,
    is_exponential,
    is_placeholder,
    key,
    upstream,
)
from tbe_ops.backends.cpu.codegen.index import Index

_PAIR = 2 * LANES  # two 16-bit vectors fill a cache line, which a streaming store should finish in one go
_RUN = 8 * _PAIR
_PREFETCH_ELEMENTS = 512


class ElementwiseSchedule:
    @classmethod
    def accepting(cls, graph: Graph) -> "ElementwiseSchedule | None":
        """Aligned graphs without a reduction, whose outputs have one shape."""
        alignment = Alignment(graph.outputs[0].shape)
        if graph.reductions or not all(alignment.place_output(output, []) for output in graph.outputs):
            return None
        return cls(graph.outputs, list(filter(alignment.is_full, upstream(graph.outputs))))

    def __init__(self, outputs: list[Tensor], full_tensors: list[Tensor]) -> None:
        self._outputs, self._full_inputs = outputs, list(filter(is_placeholder, full_tensors))
        rank = len(outputs[0].shape)
        self._exponentials = [tensor for tensor in full_tensors if is_exponential(tensor) and len(tensor.shape) == rank]
        if any(element_type(tensor) == "float16" for tensor in self._full_inputs):
            self._exponentials = []  # measured on AVX2: a second loop makes float16 a third slower

    def plan(self, frame: Frame) -> Plan:
        return Plan(frame.tasks_for(product(self._pairs(frame)), product(frame.shape(self._outputs[0]))))

    def run(self, frame: TaskFrame) -> None:
        b, pairs, width = frame.b, self._pairs(frame), frame.shape(self._outputs[0])[-1]
        share = frame.share(product(pairs), self.plan(frame).tasks)
        with frame.writing(self._outputs), b.lines(pairs, *share) as (row, first, last):
            end = b.let(minimum(last * _PAIR, width))
            rest = b.let(end - mod(end, _PAIR))
            with b.loop(first * _PAIR, rest, _RUN) as run:
                self._write_run(frame, row, run, b.let(minimum(run + _RUN, rest)))
            for start, count in b.vectors(rest, end):
                self._write(frame, row, [(start, Evaluator(frame, count))], count)

    def _pairs(self, frame: Frame) -> list[Expr]:
        *outer, width = frame.shape(self._outputs[0])
        return [*outer, frame.b.let(ceil_div(width, _PAIR))]

    def _write_run(self, frame: TaskFrame, row: list[Expr], begin: Expr, end: Expr) -> None:
        """Each exponential has a loop of its own, since a core cannot overlap the rounds of one long chain."""
        b = frame.b
        staged: dict[TensorKey, Buffer] = {}

        def evaluators(pair: Expr) -> list[tuple[Expr, Evaluator]]:
            found = []
            for index in (2 * pair, 2 * pair + 1):
                given = {tensor: partial(b.read, values, index) for tensor, values in staged.items()}
                found.append((b.let(begin + index * LANES), Evaluator(frame, LANES, given)))
            return found

        pairs = b.let(div(end - begin, _PAIR))
        for tensor in self._exponentials:
            values = b.variables(_RUN // LANES)
            with b.loop(0, pairs) as pair:
                for half, (start, evaluator) in enumerate(evaluators(pair)):
                    b.assign(values, 2 * pair + half, evaluator.value(tensor, _indices(row, start)))
            staged[key(tensor)] = values
        with b.loop(0, pairs) as pair:
            vectors = evaluators(pair)
            for tensor in self._full_inputs:
                for start, _ in vectors:
                    Prefetcher(frame).value(tensor, _indices(row, start + _PREFETCH_ELEMENTS))
            self._write(frame, row, vectors, LANES)

    def _write(self, frame: TaskFrame, row: list[Expr], vectors: list[tuple[Expr, Evaluator]], count: Expr) -> None:
        """Every output is computed before one is written, since it may be an input."""
        results = [
            (output, start, evaluator.stored(output, _indices(row, start)))
            for output in self._outputs
            for start, evaluator in vectors
        ]
        for output, start, stored in results:
            frame.write(output, [*row, start], stored, count)


def _indices(row: list[Expr], start: Expr) -> list[Index]:
    return [*map(Index.of, row), Index.ramp(start)]
