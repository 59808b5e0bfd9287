"""The schedule for reductions across rows, such as a norm's dgamma, in the same pass as the rows' own work, such as dx.

The rows are cut into parts, by the sizes alone, so the result is the same for any number of threads. Two steps: each
task runs the norm's sweeps over a part's rows and adds up its columns in the last one; then the parts are joined.
`local` holds a block's totals as [reduction][column], behind the norm's own; `shared` holds [part][reduction][column].
"""

from collections.abc import Iterator
from functools import partial

from tbe_ops.backends.cpu.codegen import vector
from tbe_ops.backends.cpu.codegen.alignment import Alignment, bind, reduced_axes
from tbe_ops.backends.cpu.codegen.builder import LANES, Expr, ceil_div, clamp, div, minimum
from tbe_ops.backends.cpu.codegen.evaluator import Evaluator
from tbe_ops.backends.cpu.codegen.frame import Frame, Plan, TaskFrame, product
from tbe_ops.backends.cpu.codegen.graph import (
    Graph,
    Tensor,
    combiner,
    element_type,
    key,
    nearest_reductions,
    producers,
    term,
)
from tbe_ops.backends.cpu.codegen.norm import NormTile, NormTiling, TilePosition
from tbe_ops.backends.cpu.codegen.norm_sweeps import NormSweeps

_MAX_PARTS = 64
_PART_ROWS = 32  # the fewest that are worth a set of totals
_PART_ELEMENTS = 16 * 1024
_BLOCK_ROWS = 128  # summed on their own before they join the part's total, which bounds the rounding error


class AcrossRowsSchedule:
    @classmethod
    def accepting(cls, graph: Graph) -> "AcrossRowsSchedule | None":
        """Aligned graphs that reduce all axes but the last, and perhaps the last too, each in reductions of their own.

        What is reduced across rows is complete only at the end, so only outputs with one value a column may read it.
        """
        alignment = Alignment.of_reductions(graph)
        if alignment is None:
            return None
        *leading, last = range(len(alignment.grid))
        across = [each for each in graph.reductions if reduced_axes(each) == leading]
        along = [each for each in graph.reductions if reduced_axes(each) == [last]]
        if not across or len(across) + len(along) < len(graph.reductions):
            return None

        def reads(tensors: list[Tensor], reductions: list[Tensor]) -> bool:
            return not set(map(key, nearest_reductions(tensors))).isdisjoint(map(key, reductions))

        by_column = [output for output in graph.outputs if reads([output], across)]
        by_row = [output for output in graph.outputs if not reads([output], across)]
        fits = (
            not any(reads(producers(reduction), across) for reduction in graph.reductions)
            and not reads(by_column, along)
            and all(alignment.place_output(output, leading) for output in by_column)
            and all(alignment.place_output(output, [], [last]) for output in by_row)
        )
        operands = [term(reduction).args[0] for reduction in across]
        return cls(NormSweeps(alignment, [last], along, by_row, operands), across, by_column) if fits else None

    def __init__(self, norm: NormSweeps, reductions: list[Tensor], outputs: list[Tensor]) -> None:
        self._norm, self._reductions, self._outputs = norm, reductions, outputs

    def plan(self, frame: Frame) -> Plan:
        parts, floats = self._parts(frame), self._totals_at(frame, 1, 0, 0)
        local_floats = NormTiling.of(self._norm, frame).local_floats + floats
        return Plan(parts, steps=2, shared_floats=parts * floats, local_floats=local_floats)

    def run(self, frame: TaskFrame) -> None:
        for is_first_step in frame.b.branches(frame.step < 1):
            (self._reduce_part if is_first_step else self._join_parts)(frame)

    def _reduce_part(self, frame: TaskFrame) -> None:
        b, tiling = frame.b, NormTiling.of(self._norm, frame)
        block_at, part_at = b.let(tiling.local_floats), b.let(self._totals_at(frame, frame.task, 0, 0))
        begin, end = frame.share(product(tiling.grid), self._parts(frame))

        def add_row(position: TilePosition, evaluator: Evaluator) -> None:
            indices = position.indices()
            for place, reduction in enumerate(self._reductions):
                at = block_at + self._totals_at(frame, 0, place, position.coordinates[-1])
                so_far = b.load(frame.local, at)
                total = evaluator.combined(combiner(reduction), so_far, term(reduction), bind(reduction, indices))
                b.store(frame.local, at, total)

        for kind, at in self._each_total(frame):
            b.store(frame.shared, part_at + at, vector.neutral(kind))
        with b.loop(begin, end, _BLOCK_ROWS) as first:
            for kind, at in self._each_total(frame):
                b.store(frame.local, block_at + at, vector.neutral(kind))
            last = b.let(minimum(first + _BLOCK_ROWS, end))
            for staged in b.branches(tiling.is_staged):
                with frame.writing(self._norm.full_outputs), b.walk(tiling.grid, first, last) as row:
                    NormTile(self._norm, frame, tiling, row, staged).normalise(add_row)
            for kind, at in self._each_total(frame):
                total = vector.combine(kind, b.load(frame.shared, part_at + at), b.load(frame.local, block_at + at))
                b.store(frame.shared, part_at + at, total)

    def _join_parts(self, frame: TaskFrame) -> None:
        b, parts = frame.b, self._parts(frame)
        *rows, width = map(frame.size, self._norm.shape)
        for column, count in b.vectors(*frame.share_of_vectors(width, parts)):
            given = {}
            for place, reduction in enumerate(self._reductions):
                kind, total = combiner(reduction), b.variables(1)
                b.assign(total, 0, vector.neutral(kind))
                with b.loop(0, parts) as part:
                    value = b.load(frame.shared, self._totals_at(frame, part, place, column))
                    b.assign(total, 0, vector.combine(kind, b.read(total, 0), value))
                given[key(reduction)] = partial(vector.rounded, b, b.read(total, 0), element_type(reduction))
            point = [0] * len(rows) + [column]
            self._norm.alignment.write(frame, Evaluator(frame, count, given), self._outputs, point, count)

    def _parts(self, frame: Frame) -> Expr:
        *outer, width = map(frame.size, self._norm.shape)
        rows = product(outer)
        return frame.b.let(clamp(minimum(div(rows, _PART_ROWS), div(rows * width, _PART_ELEMENTS)), 1, _MAX_PARTS))

    def _totals_at(self, frame: Frame, part: Expr, place: int, column: Expr) -> Expr:
        return (part * len(self._reductions) + place) * ceil_div(
            frame.size(self._norm.shape[-1]), LANES
        ) * LANES + column

    def _each_total(self, frame: TaskFrame) -> Iterator[tuple[type, Expr]]:
        """Opens a loop over the columns, and yields each reduction's combiner and offset inside it."""
        with frame.b.loop(0, frame.size(self._norm.shape[-1]), LANES) as column:
            for place, reduction in enumerate(self._reductions):
                yield combiner(reduction), self._totals_at(frame, 0, place, column)
