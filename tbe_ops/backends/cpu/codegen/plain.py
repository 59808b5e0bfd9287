"""Plain loops for any graph that no fast schedule accepts: one element at a time, with every index checked.

Each reduction has a step of its own, which leaves its result in `shared`. The next step puts the outputs there too,
and the last copies them out, since an output may be an input that other elements still need.
"""

from collections.abc import Iterator, Sequence

from tbe_ops.backends.cpu.codegen import vector
from tbe_ops.backends.cpu.codegen.builder import (
    LANES,
    VECTOR,
    Expr,
    address,
    ceil_div,
    div,
    dtype_of,
    maximum,
    minimum,
    mod,
    splat,
)
from tbe_ops.backends.cpu.codegen.evaluator import Bindings, Evaluator
from tbe_ops.backends.cpu.codegen.frame import Frame, Plan, TaskFrame, element_bytes, product
from tbe_ops.backends.cpu.codegen.graph import FLOATS, Graph, Tensor, combiner, element_type, term
from tbe_ops.backends.cpu.codegen.index import Index
from tbe_ops.emulator.apache_tvm import tirx

_BLOCK = 256  # terms combined on their own before they join the total, which bounds the rounding error


class PlainSchedule:
    def __init__(self, graph: Graph) -> None:
        self._reductions, self._outputs = graph.reductions, graph.outputs
        self._kept = self._reductions + self._outputs

    def plan(self, frame: Frame) -> Plan:
        counts = [product(frame.shape(tensor)) for tensor in self._kept]
        terms = [product([*frame.shape(each), *_extents(frame, each)]) for each in self._reductions]
        tasks = frame.tasks_for(sum(counts), sum(counts + terms) * LANES)
        return Plan(tasks, steps=len(self._reductions) + 2, shared_floats=self._starts(frame)[-1])

    def run(self, frame: TaskFrame) -> None:
        b, tasks = frame.b, self.plan(frame).tasks
        buffers = [
            b.view(address(frame.shared, start), vector.storage_dtype(element_type(tensor)), "kept")
            for tensor, start in zip(self._kept, self._starts(frame), strict=False)
        ]
        for step, (reduction, buffer) in enumerate(zip(self._reductions, buffers, strict=False)):
            with b.when(frame.step.equal(step)):
                for offset, indices in _elements(frame, reduction, tasks):
                    total = _reduce(frame, reduction, indices)
                    b.assign(buffer, offset, _first(b.let(vector.narrow(b, total, element_type(reduction)))))
            frame.hold(reduction, buffer)
        for output, buffer in zip(self._outputs, buffers[len(self._reductions) :], strict=True):
            with b.when(frame.step.equal(len(self._reductions))):
                for offset, indices in _elements(frame, output, tasks):
                    b.assign(buffer, offset, _first(_ElementEvaluator(frame).stored(output, indices)))
            with (
                b.when(frame.step > len(self._reductions)),
                b.loop(*frame.share(product(frame.shape(output)), tasks)) as offset,
            ):
                b.assign(frame.buffer(output), offset, b.read(buffer, offset))

    def _starts(self, frame: Frame) -> list[Expr]:
        """Of each kept tensor in `shared`, and then their end."""
        starts: list[Expr] = [0]
        for tensor in self._kept:
            floats = ceil_div(product(frame.shape(tensor)) * element_bytes(tensor), 4 * LANES) * LANES
            starts.append(frame.b.let(starts[-1] + floats))
        return starts


class _ElementEvaluator(Evaluator):
    """Every lane holds the same element. So any integer can be an index, and a select evaluates only one side."""

    def integers(self, expr: Expr, bindings: Bindings) -> Index:
        if isinstance(expr, tirx.IntImm | tirx.Var):
            return super().integers(expr, bindings)
        return Index.of(self._b.let(_first(self.evaluate(expr, bindings))))

    def _position(self, expr: Expr, bindings: Bindings) -> None:
        return None

    def _read(self, expr: Expr, bindings: Bindings) -> tuple[Tensor, list[Index]]:
        tensor, *index_exprs = expr.args
        indices = [self.integers(index, bindings) for index in index_exprs]
        for index, size in zip(indices, self._frame.shape(tensor), strict=True):
            self._check(index, size)
        return tensor, indices

    def _load(self, tensor: Tensor, indices: Sequence[Index]) -> Expr:
        offset = self._frame.offset(tensor, [index.scalar for index in indices])
        return vector.widen(splat(self._b.read(self._frame.buffer(tensor), offset)), element_type(tensor))

    def _select(self, expr: Expr, bindings: Bindings) -> Expr:
        result = self._b.variables(1, VECTOR if dtype_of(expr) in FLOATS else vector.INTEGERS)
        for holds in self._b.branches(_first(self.evaluate(expr.condition, bindings)) > 0):
            self._b.assign(result, 0, self.nested().evaluate(expr.true_value if holds else expr.false_value, bindings))
        return self._b.read(result, 0)


def _first(value: Expr) -> Expr:
    return vector.shuffle([value], [0])


def _extents(frame: Frame, reduction: Tensor) -> list[Expr]:
    return [maximum(frame.size(axis.dom.extent), 0) for axis in reduction.op.reduce_axis]


def _unravel(frame: Frame, offset: Expr, shape: Sequence[Expr]) -> list[Expr]:
    indices = []
    for size in reversed(shape[1:]):
        indices.append(frame.b.let(mod(offset, maximum(size, 1))))
        offset = frame.b.let(div(offset, maximum(size, 1)))
    return [offset, *reversed(indices)] if shape else []


def _elements(frame: TaskFrame, tensor: Tensor, tasks: Expr) -> Iterator[tuple[Expr, list[Index]]]:
    """Opens a loop over this task's share of a tensor, and yields the offset and the indices inside it."""
    shape = frame.shape(tensor)
    with frame.b.loop(*frame.share(product(shape), tasks)) as offset:
        yield offset, [*map(Index.of, _unravel(frame, offset, shape))]


def _reduce(frame: TaskFrame, reduction: Tensor, indices: list[Index]) -> Expr:
    b, kind, extents = frame.b, combiner(reduction), _extents(frame, reduction)
    neutral, count = vector.neutral(kind, element_type(reduction)), b.let(product(extents))
    bindings = {axis.var: index for axis, index in zip(reduction.op.axis, indices, strict=True)}

    def fold(begin: Expr, end: Expr, step: int) -> Expr:
        total = b.variables(1, dtype_of(neutral))
        b.assign(total, 0, neutral)
        with b.loop(begin, end, step) as offset:
            if step > 1:
                value = fold(offset, b.let(minimum(offset + step, end)), step // _BLOCK)
            else:
                for axis, index in zip(reduction.op.reduce_axis, _unravel(frame, offset, extents), strict=True):
                    bindings[axis.var] = Index.of(b.let(index + frame.size(axis.dom.min)))
                value = _ElementEvaluator(frame).evaluate(term(reduction), bindings)
            b.assign(total, 0, vector.combine(kind, b.read(total, 0), value))
        return b.read(total, 0)

    return fold(0, count, _BLOCK**2)
