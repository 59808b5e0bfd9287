"""Turns the graph's element-wise expressions into vector code, inlining every producer.

This is the only place where an operator's arithmetic reaches the kernel. The schedules decide which 16 elements are
wanted next; the evaluator emits the loads and instructions for them.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tbe_ops.backends.cpu.codegen import vector
from tbe_ops.backends.cpu.codegen.builder import (
    LANES,
    Expr,
    dtype_of,
    first_lanes,
    int64,
    is_full,
    maximum,
    minimum,
    splat,
)
from tbe_ops.backends.cpu.codegen.frame import TaskFrame, element_type
from tbe_ops.backends.cpu.codegen.graph import Tensor, is_placeholder, is_reduction
from tbe_ops.backends.cpu.codegen.index import Index
from tbe_ops.emulator.apache_tvm import tirx, tvm

Bindings = Mapping[Any, Index]  # axis variable -> its value
Condition = tuple[bool, ...] | Expr  # a tuple where every lane is known at compile time

_ARITHMETIC = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
}
_COMPARISONS = {
    tirx.EQ: operator.eq,
    tirx.NE: operator.ne,
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.GT: operator.gt,
    tirx.GE: operator.ge,
}
_LLVM_FUNCTIONS = {"tirx.fabs": "fabs", "tirx.sqrt": "sqrt", "tirx.log": "log"}


class Evaluator:
    """Values are float32 vectors, remembered for reuse, so an evaluator must not outlive the block it was made in.

    Only the first `count` lanes are loaded. `given` supplies tensors that the schedule has computed already.
    """

    def __init__(self, frame: TaskFrame, count: Expr = LANES, given: Mapping[Any, Callable[[], Expr]] | None = None):
        self._frame = frame
        self._b = frame.b
        self._count = count
        self._given = given or {}
        self._memo: dict[object, tuple[object, Expr]] = {}

    def nested(self) -> "Evaluator":
        """An evaluator for an inner block, which reuses what this one has computed."""
        inner = Evaluator(self._frame, self._count, self._given)
        inner._memo = dict(self._memo)
        return inner

    def value(self, tensor: Tensor, indices: Sequence[Index]) -> Expr:
        if tensor.op in self._given:
            return self._remember(tensor.op, (), self._given[tensor.op])
        if is_placeholder(tensor):
            return self._remember(tensor.op, indices, lambda: self._load(tensor, indices))
        return self._remember(tensor.op, indices, lambda: self.floats(*self._definition(tensor, indices)))

    def stored(self, tensor: Tensor, indices: Sequence[Index]) -> Expr:
        """An output's value in its storage type."""
        return self._b.let(vector.narrow(self._b, self.value(tensor, indices), element_type(tensor)))

    def plus(self, total: Expr | None, expr: Expr, bindings: Bindings) -> Expr:
        """`total + expr`, with nothing added in the lanes past `count`."""
        if not is_full(self._count):
            # If LLVM 22 sees that a select has the mask of a load, it may move the mask off the load.
            lanes = first_lanes(self._count * self._frame.hidden_one)
            term = tirx.Select(lanes, self.floats(expr, bindings), splat(0.0))
        elif total is not None and (factors := self._factors(expr, bindings)):
            return self._b.let(vector.fma(*factors, total))
        else:
            term = self.floats(expr, bindings)
        return self._b.let(term if total is None else total + term)

    def floats(self, expr: Expr, bindings: Bindings) -> Expr:
        return self._b.let(self._floats(expr, bindings))

    def _floats(self, expr: Expr, bindings: Bindings) -> Expr:
        def evaluate(operand: Expr) -> Expr:
            return self.floats(operand, bindings)

        match expr:
            case tirx.FloatImm():
                return splat(float(expr.value))
            case tirx.Var():
                return splat(self._frame.variables[expr])
            case tirx.Cast() if "int" in dtype_of(expr.value):
                return splat(tirx.Cast("float32", int64(self.integers(expr.value, bindings).scalar)))
            case tirx.Cast():
                return self._rounded(evaluate(expr.value), expr)
            case tirx.Add() if dtype_of(expr) == "float32":
                for product, addend in ((expr.a, expr.b), (expr.b, expr.a)):
                    if factors := self._factors(product, bindings):
                        return vector.fma(*factors, evaluate(addend))
                return evaluate(expr.a) + evaluate(expr.b)
            case tirx.Sub() if dtype_of(expr) == "float32":
                # The same result, from the multiplier: on AMD's cores the adder also has all the conversions to do.
                return vector.fma(evaluate(expr.b), self._frame.minus_one, evaluate(expr.a))
            case tirx.Add() | tirx.Sub() | tirx.Mul() | tirx.Div():
                return self._rounded(type(expr)(evaluate(expr.a), evaluate(expr.b)), expr)
            case tirx.Min():
                return vector.minimum(evaluate(expr.a), evaluate(expr.b))
            case tirx.Max():
                return vector.maximum(evaluate(expr.a), evaluate(expr.b))
            case tirx.Select():
                return self._select(expr, bindings)
            case tvm.ir.Call() if _is_tensor_read(expr):
                return self.value(*self._read(expr, bindings))
            case tvm.ir.Call() if expr.op.name == "tirx.exp":
                return self._rounded(vector.exp(self._b, evaluate(expr.args[0])), expr)
            case tvm.ir.Call() if expr.op.name in _LLVM_FUNCTIONS:
                return self._rounded(vector.unary(_LLVM_FUNCTIONS[expr.op.name], evaluate(expr.args[0])), expr)
        raise NotImplementedError(f"the CPU backend cannot compute {expr}")

    def integers(self, expr: Expr, bindings: Bindings) -> Index:
        match expr:
            case tirx.IntImm():
                return Index.of(int(expr))
            case tirx.Var():
                return bindings[expr] if expr in bindings else Index.of(self._frame.variables[expr])
            case tirx.Cast():
                return self.integers(expr.value, bindings)
            case tirx.Min() | tirx.Max():
                a, b = self.integers(expr.a, bindings), self.integers(expr.b, bindings)
                pick = minimum if isinstance(expr, tirx.Min) else maximum
                return Index(None, a.map(pick, b)) if a.base is b.base is None else Index.of(pick(a.scalar, b.scalar))
            case tvm.ir.Call() if _is_tensor_read(expr):
                tensor, indices = self._read(expr, bindings)
                return Index.of(self._remember(tensor.op, indices, lambda: self._load_integer(tensor, indices)))
            case _ if type(expr) in _ARITHMETIC:
                return _ARITHMETIC[type(expr)](self.integers(expr.a, bindings), self.integers(expr.b, bindings))
        raise NotImplementedError(f"the CPU backend cannot index with {expr}")

    def _condition(self, expr: Expr, bindings: Bindings) -> Condition:
        if isinstance(expr, tirx.IntImm):
            return (bool(expr.value),) * LANES
        if isinstance(expr, tirx.And | tirx.Or):
            a, b = self._condition(expr.a, bindings), self._condition(expr.b, bindings)
            if isinstance(a, tuple) and isinstance(b, tuple):
                return tuple(map(operator.and_ if isinstance(expr, tirx.And) else operator.or_, a, b))
            return type(expr)(_as_mask(a), _as_mask(b))
        if type(expr) not in _COMPARISONS:
            raise NotImplementedError(f"the CPU backend cannot test {expr}")
        if "int" not in dtype_of(expr.a):
            return type(expr)(self.floats(expr.a, bindings), self.floats(expr.b, bindings))
        left, right = self.integers(expr.a, bindings), self.integers(expr.b, bindings)
        if left.base is None and right.base is None:
            return left.map(_COMPARISONS[type(expr)], right)
        if left.is_uniform and right.is_uniform:
            return splat(type(expr)(int64(left.scalar), int64(right.scalar)))
        return type(expr)(left.as_vector(), right.as_vector())

    def _select(self, expr: Expr, bindings: Bindings) -> Expr:
        """As in TVM, both sides may be evaluated, so both must index within bounds."""
        condition = self._condition(expr.condition, bindings)
        if isinstance(condition, tuple) and len(set(condition)) == 1:
            return self.floats(expr.true_value if condition[0] else expr.false_value, bindings)
        sides = self.floats(expr.true_value, bindings), self.floats(expr.false_value, bindings)
        return tirx.Select(_as_mask(condition), *sides)

    def _factors(self, expr: Expr, bindings: Bindings) -> tuple[Expr, Expr] | None:
        """The operands of a float32 product, so that the sum it feeds can be a fused multiply-add."""
        while _is_tensor_read(expr):
            tensor, indices = self._read(expr, bindings)
            if is_placeholder(tensor) or tensor.op in self._given:
                return None
            expr, bindings = self._definition(tensor, indices)
        if isinstance(expr, tirx.Mul) and dtype_of(expr) == "float32":
            return self.floats(expr.a, bindings), self.floats(expr.b, bindings)
        return None

    def _rounded(self, value: Expr, like: Expr) -> Expr:
        """LLVM drops the widening again where the value goes straight to memory."""
        return vector.widen(vector.narrow(self._b, self._b.let(value), dtype_of(like)), dtype_of(like))

    def _definition(self, tensor: Tensor, indices: Sequence[Index]) -> tuple[Expr, Bindings]:
        if is_reduction(tensor):
            raise NotImplementedError(f"no schedule places the reduction {tensor.name}")
        return tensor.op.body[0], {axis.var: index for axis, index in zip(tensor.op.axis, indices, strict=True)}

    def _read(self, expr: Expr, bindings: Bindings) -> tuple[Tensor, list[Index]]:
        tensor, *index_exprs = expr.args
        indices = [self.integers(index, bindings) for index in index_exprs]
        for index_expr, index, size in zip(index_exprs, indices, self._frame.shape(tensor), strict=True):
            if _comes_from_data(index_expr):
                with self._b.when(tirx.any(index.scalar < 0, index.scalar >= size)):
                    self._frame.refuse_index()
        return tensor, indices

    def _load_integer(self, tensor: Tensor, indices: Sequence[Index]) -> Expr:
        offset = self._frame.offset(tensor, [index.scalar for index in indices])
        return self._b.read(self._frame.buffer(tensor), offset).astype("int64")

    def _load(self, tensor: Tensor, indices: Sequence[Index]) -> Expr:
        *outer, last = indices
        width = self._frame.shape(tensor)[-1]
        if last.base is None and isinstance(width, int) and not last.is_uniform:
            return self._gather(tensor, outer, last.offsets, width)
        offset = self._frame.offset(tensor, [*(index.scalar for index in outer), last.first])
        if last.is_uniform:
            return vector.widen(splat(self._b.read(self._frame.buffer(tensor), offset)), element_type(tensor))
        if not last.is_ramp:
            raise NotImplementedError(f"{tensor.name} is not read contiguously, and its last size is unknown")
        return self._load_vector(tensor, offset, self._count)

    def _gather(self, tensor: Tensor, outer: Sequence[Index], columns: Sequence[int], width: int) -> Expr:
        """Known columns of a row of known width: load the row's vectors that hold them, and shuffle."""
        row = [index.scalar for index in outer]
        columns = [min(max(column, 0), width - 1) for column in columns]  # lanes past `count` may point anywhere

        def piece(start: int) -> Expr:
            offset = self._frame.offset(tensor, [*row, start])
            count = min(LANES, width - start)
            return self._remember((tensor.op, start), outer, lambda: self._load_vector(tensor, offset, count))

        starts = sorted({column - column % LANES for column in columns})
        lanes = [starts.index(column - column % LANES) * LANES + column % LANES for column in columns]
        return vector.shuffle([piece(start) for start in starts], lanes)

    def _load_vector(self, tensor: Tensor, offset: Expr, count: Expr) -> Expr:
        return vector.widen(self._b.load(self._frame.buffer(tensor), offset, count), element_type(tensor))

    def _remember(self, subject: object, indices: Sequence[Index], compute: Callable[[], Expr]) -> Expr:
        key = (subject, *(index.key for index in indices))
        if key not in self._memo:
            self._memo[key] = indices, self._b.let(compute())  # a key hashes variables' addresses, so keep them alive
        return self._memo[key][1]


class Prefetcher(Evaluator):
    """Asks for the memory that a value is made from. Nothing reads the value, so LLVM removes the arithmetic."""

    def _load_vector(self, tensor: Tensor, offset: Expr, count: Expr) -> Expr:
        self._b.prefetch(self._frame.buffer(tensor), offset)
        return splat(0.0)


def _is_tensor_read(expr: Expr) -> bool:
    return isinstance(expr, tvm.ir.Call) and expr.op.name == "te.tensor_load"


def _comes_from_data(index: Expr) -> bool:
    if isinstance(index, tirx.Cast):
        return _comes_from_data(index.value)
    return _is_tensor_read(index) or (hasattr(index, "b") and (_comes_from_data(index.a) or _comes_from_data(index.b)))


def _as_mask(condition: Condition) -> Expr:
    if not isinstance(condition, tuple):
        return condition
    flags = tirx.Shuffle([tirx.const(int(flag), "int32") for flag in condition], list(range(LANES)))
    return tirx.NE(flags, splat(0, "int32"))
