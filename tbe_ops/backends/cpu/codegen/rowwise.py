"""The schedule for graphs without a reduction, whose last axis is short and known, such as an attention head.

A row is unrolled whole. Every column is then a constant, so reading other columns of the row becomes a shuffle.
"""

import itertools
from collections.abc import Sequence

from tbe_ops.backends.cpu.codegen.builder import LANES, Expr, ceil_div
from tbe_ops.backends.cpu.codegen.evaluator import Bindings, Evaluator, Prefetcher
from tbe_ops.backends.cpu.codegen.frame import Frame, Plan, TaskFrame, product
from tbe_ops.backends.cpu.codegen.graph import Graph, Tensor, body, is_float, is_placeholder, parts, reads, upstream
from tbe_ops.backends.cpu.codegen.index import Index
from tbe_ops.emulator.apache_tvm import tirx
from tbe_ops.emulator.tbe.graph import same_shape
from tbe_ops.native import host

_PREFETCH_ELEMENTS = 1024
_MAX_WIDTH = 4096


class RowwiseSchedule:
    @classmethod
    def accepting(cls, graph: Graph) -> "RowwiseSchedule | None":
        """Outputs of one shape with a known width, made from known columns of their own row and of tables' rows."""
        shape = list(graph.outputs[0].shape)
        if graph.reductions or len(shape) < 2 or not all(same_shape(each.shape, shape) for each in graph.outputs):
            return None
        if not isinstance(shape[-1], tirx.IntImm) or int(shape[-1]) > _MAX_WIDTH:
            return None
        computed = [tensor for tensor in upstream(graph.outputs) if not is_placeholder(tensor)]
        if not all(_stays_in_rows(tensor, shape) for tensor in computed):
            return None
        trial, width = TaskFrame(graph, host.instruction_set()), int(shape[-1])
        row = [Index.of(tirx.Var("row", "int64")) for _ in shape[1:]]
        try:
            for output, start in itertools.product(graph.outputs, range(0, width, LANES)):
                _TrialEvaluator(trial, min(LANES, width - start)).value(output, [*row, Index.ramp(start)])
        except NotImplementedError:
            return None
        return cls(graph)

    def __init__(self, graph: Graph) -> None:
        self._outputs = graph.outputs
        shape = graph.outputs[0].shape
        self._full_size = [tensor for tensor in graph.inputs if tensor is not None and same_shape(tensor.shape, shape)]

    def plan(self, frame: Frame) -> Plan:
        *outer, width = frame.shape(self._outputs[0])
        return Plan(frame.tasks_for(product(outer), product(outer) * width))

    def run(self, frame: TaskFrame) -> None:
        *outer, width = frame.shape(self._outputs[0])
        share = frame.share(product(outer), self.plan(frame).tasks)
        with frame.writing(self._outputs), frame.b.lines(outer, *share) as (line, first, last):
            # What neighbouring rows have in common, such as a token's table entries, is computed before their loop.
            common = _TableEvaluator(frame)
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


class _TableEvaluator(Evaluator):
    """Checks the row that is read of any tensor but those of the outputs' shape, which are read in their own row."""

    def _load(self, tensor: Tensor, indices: Sequence[Index]) -> Expr:
        if not same_shape(tensor.shape, self._frame.graph.outputs[0].shape):
            for index, size in zip(indices[:-1], self._frame.shape(tensor), strict=False):
                self._check(index, size)
        return super()._load(tensor, indices)


class _TrialEvaluator(Evaluator):
    """Refuses a read whose columns are not known to lie within the row."""

    def __init__(self, frame: TaskFrame, count: int) -> None:
        super().__init__(frame)
        self._lanes = count

    def _read(self, expr: Expr, bindings: Bindings) -> tuple[Tensor, list[Index]]:
        tensor, indices = super()._read(expr, bindings)
        columns, width = indices[-1], self._frame.shape(tensor)[-1]
        is_inside = (
            columns.base is None
            and isinstance(width, int)
            and all(0 <= column < width for column in columns.offsets[: self._lanes])
        )
        if not is_inside and (is_float(tensor) or not columns.is_uniform):
            raise NotImplementedError(f"the columns of {tensor.op.name} are not known")
        return tensor, indices


def _stays_in_rows(tensor: Tensor, shape: list[Expr]) -> bool:
    """What has the outputs' shape may be overwritten, so it is read in its own row. No row is found by a shift."""
    own_row = [axis.var for axis in tensor.op.axis][:-1]
    for source, indices in reads(body(tensor)):
        if same_shape(source.shape, shape) and not (
            same_shape(tensor.shape, shape) and same_shape(indices[:-1], own_row)
        ):
            return False
        for index in indices[:-1]:
            arithmetic = [part for part in parts(index) if isinstance(part, tirx.Add | tirx.Sub | tirx.Mul)]
            if any(inner.same_as(axis.var) for part in arithmetic for inner in parts(part) for axis in tensor.op.axis):
                return False
    return True
