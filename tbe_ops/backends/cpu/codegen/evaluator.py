"""Turns the graph's element-wise expressions into vector code, inlining every producer.

This is the only place where an operator's arithmetic reaches the kernel. The schedules decide which 16 elements are
wanted next; the evaluator emits the loads and instructions for them.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tbe_ops.backends.cpu.codegen import vector
from tbe_ops.backends.cpu.codegen.builder import (
    LANES,
    VECTOR,
    Expr,
    dtype_of,
    first_lanes,
    int64,
    is_full,
    maximum,
    minimum,
    splat,
)
from tbe_ops.backends.cpu.codegen.frame import TaskFrame
from tbe_ops.backends.cpu.codegen.graph import (
    FLOATS,
    Tensor,
    TensorKey,
    body,
    element_type,
    is_constant,
    is_float,
    is_placeholder,
    is_reduction,
    is_tensor_read,
    key,
    parts,
)
from tbe_ops.backends.cpu.codegen.index import Index
from tbe_ops.emulator.apache_tvm import tirx, tvm

Bindings = Mapping[Any, Index]  # axis variable -> its value
Given = Mapping[TensorKey, Callable[[], Expr]]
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
_LLVM_FUNCTIONS = {
    "prim.ceil": "ceil",
    **{f"tirx.{name}": name for name in ("fabs", "sqrt", "log", "floor", "trunc", "nearbyint")},
}
_BITWISE = (tvm.ir.prim.expr.BitwiseAnd, tvm.ir.prim.expr.BitwiseOr, tvm.ir.prim.expr.BitwiseXor)
DTYPES = (*FLOATS, "bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64")


class Evaluator:
    """Values are float32 or int64 vectors, kept for reuse, so an evaluator must not outlive the block it was made in.

    Only the first `count` lanes are loaded. `given` supplies tensors that the schedule has computed already.
    """

    def __init__(self, frame: TaskFrame, count: Expr = LANES, given: Given | None = None):
        self._frame = frame
        self._b = frame.b
        self._count = count
        self._given = given or {}
        self._memo: dict[object, tuple[object, Expr]] = {}

    def nested(self) -> "Evaluator":
        """An evaluator for an inner block, which reuses what this one has computed."""
        inner = type(self)(self._frame, self._count, self._given)
        inner._memo = dict(self._memo)
        return inner

    def value(self, tensor: Tensor, indices: Sequence[Index]) -> Expr:
        if key(tensor) in self._given:
            return self._remember(key(tensor), (), self._given[key(tensor)])
        if self._frame.is_in_memory(tensor):
            return self._remember(key(tensor), indices, lambda: self._load(tensor, indices))
        return self._remember(key(tensor), indices, lambda: self.evaluate(*self._definition(tensor, indices)))

    def stored(self, tensor: Tensor, indices: Sequence[Index]) -> Expr:
        """An output's value in its storage type."""
        expr, bindings = self._definition(tensor, indices)
        is_rounding = isinstance(expr, tirx.Cast) and dtype_of(expr) == "bfloat16" and dtype_of(expr.value) in FLOATS
        # LLVM cannot see that rounding to bfloat16 a second time changes nothing.
        value = self.evaluate(expr.value, bindings) if is_rounding else self.value(tensor, indices)
        return self._b.let(vector.narrow(self._b, value, element_type(tensor)))

    def plus(self, total: Expr | None, expr: Expr, bindings: Bindings) -> Expr:
        """`total + expr`, with nothing added in the lanes past `count`."""
        if not is_full(self._count):
            term = self._padded(self.evaluate(expr, bindings), splat(0.0))
        elif total is not None and (factors := self._factors(expr, bindings)):
            return self._b.let(vector.fma(*factors, total))
        else:
            term = self.evaluate(expr, bindings)
        return self._b.let(term if total is None else total + term)

    def combined(self, kind: type, total: Expr | None, expr: Expr, bindings: Bindings) -> Expr:
        """As `plus`, for any combiner of floats."""
        if kind is tirx.Add:
            return self.plus(total, expr, bindings)
        term = self._b.let(self._padded(self.evaluate(expr, bindings), vector.neutral(kind)))
        return term if total is None else self._b.let(vector.combine(kind, total, term))

    def evaluate(self, expr: Expr, bindings: Bindings) -> Expr:
        dtype = dtype_of(expr)
        if dtype not in DTYPES:
            raise NotImplementedError(f"the CPU backend cannot compute in {dtype}, only in {', '.join(DTYPES)}")
        return self._b.let((self._floats if dtype in FLOATS else self._whole_numbers)(expr, bindings))

    def _padded(self, value: Expr, fill: Expr) -> Expr:
        if is_full(self._count):
            return value
        # If LLVM 22 sees that a select has the mask of a load, it may move the mask off the load.
        return tirx.Select(first_lanes(self._count * self._frame.hidden_one), value, fill)

    def _floats(self, expr: Expr, bindings: Bindings) -> Expr:
        def evaluate(operand: Expr) -> Expr:
            return self.evaluate(operand, bindings)

        match expr:
            case tirx.FloatImm():
                return splat(float(expr.value))
            case tirx.Var():
                return self._rounded(splat(self._frame.variable(expr)), expr)
            case tirx.Cast() if dtype_of(expr.value) not in FLOATS:
                index = self._position(expr.value, bindings)
                if index and index.is_uniform:
                    return self._rounded(splat(tirx.Cast("float32", int64(index.scalar))), expr)
                return self._rounded(tirx.Cast(VECTOR, evaluate(expr.value)), expr)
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
            case tirx.Min() | tirx.Max() if isinstance(expr.b, tirx.FloatImm) and not math.isnan(expr.b.value):
                pick = vector.minimum if isinstance(expr, tirx.Min) else vector.maximum
                return pick(evaluate(expr.a), evaluate(expr.b))
            case tirx.Min() | tirx.Max():
                return vector.combine(type(expr), evaluate(expr.a), evaluate(expr.b))
            case tirx.Select():
                return self._select(expr, bindings)
            case tvm.ir.Call() if is_tensor_read(expr):
                return self.value(*self._read(expr, bindings))
            case tvm.ir.Call() if expr.op.name == "tirx.exp":
                return self._rounded(vector.exp(self._b, evaluate(expr.args[0])), expr)
            case tvm.ir.Call() if expr.op.name in _LLVM_FUNCTIONS:
                return self._rounded(vector.unary(_LLVM_FUNCTIONS[expr.op.name], evaluate(expr.args[0])), expr)
        raise NotImplementedError(f"the CPU backend cannot compute {expr}")

    def _whole_numbers(self, expr: Expr, bindings: Bindings) -> Expr:
        """Integers as data, which wrap around as their dtype does. A bool is 0 or 1."""

        def evaluate(operand: Expr) -> Expr:
            return self.evaluate(operand, bindings)

        match expr:
            case tirx.IntImm() | tirx.Var():
                index = self.integers(expr, bindings)
                return splat(int64(index.scalar)) if index.is_uniform else index.as_vector()
            case tirx.Select():
                return self._select(expr, bindings)
            case tvm.ir.Call() if is_tensor_read(expr):
                return self.value(*self._read(expr, bindings))
            case _ if isinstance(expr, _BITWISE):
                return type(expr)(evaluate(expr.a), evaluate(expr.b))
            case tvm.ir.prim.expr.BitwiseNot():
                ones = splat(1 if dtype_of(expr) == "bool" else -1, "int64")
                return self._rounded(evaluate(expr.a) ^ ones, expr)
            case _ if dtype_of(expr) == "bool":
                return tirx.Select(_as_mask(self._condition(expr, bindings)), splat(1, "int64"), splat(0, "int64"))
            case tirx.Cast() if dtype_of(expr.value) in FLOATS:
                return vector.truncate(self._b, evaluate(expr.value), dtype_of(expr))
            case tirx.Cast():
                return self._rounded(evaluate(expr.value), expr)
            case tirx.Add() | tirx.Sub() | tirx.Mul() | tirx.Min() | tirx.Max():
                return self._rounded(type(expr)(evaluate(expr.a), evaluate(expr.b)), expr)
            case tirx.Div() | tirx.Mod() | tirx.FloorDiv() | tirx.FloorMod():
                floors = isinstance(expr, tirx.FloorDiv | tirx.FloorMod)
                quotient, rest = vector.divide(self._b, evaluate(expr.a), evaluate(expr.b), floors)
                return self._rounded(quotient if isinstance(expr, tirx.Div | tirx.FloorDiv) else rest, expr)
        raise NotImplementedError(f"the CPU backend cannot compute {expr}")

    def _position(self, expr: Expr, bindings: Bindings) -> Index | None:
        """An integer that follows from the indices and sizes alone, if an `Index` can hold it."""
        if all(dtype_of(part) in ("int32", "int64") and not is_tensor_read(part) for part in parts(expr)):
            with suppress(NotImplementedError):
                return self.integers(expr, bindings)
        return None

    def integers(self, expr: Expr, bindings: Bindings) -> Index:
        match expr:
            case tirx.IntImm():
                return Index.of(int(expr))
            case tirx.Var():
                return bindings[expr] if expr in bindings else Index.of(self._frame.variable(expr))
            case tirx.Cast() if dtype_of(expr) in ("int32", "int64") and dtype_of(expr.value) not in FLOATS:
                return self.integers(expr.value, bindings)
            case tirx.Min() | tirx.Max():
                a, b = self.integers(expr.a, bindings), self.integers(expr.b, bindings)
                pick = minimum if isinstance(expr, tirx.Min) else maximum
                return Index(None, a.map(pick, b)) if a.base is b.base is None else Index.of(pick(a.scalar, b.scalar))
            case tvm.ir.Call() if is_tensor_read(expr) and is_placeholder(expr.args[0]):
                tensor, indices = self._read(expr, bindings)
                subject = key(tensor), "as an index"
                return Index.of(self._remember(subject, indices, lambda: self._load_integer(tensor, indices)))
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
        if isinstance(expr, tirx.Not):
            return tirx.Not(_as_mask(self._condition(expr.a, bindings)))
        if isinstance(expr, (tirx.Cast, tirx.Select, tvm.ir.prim.expr.BitwiseNot, *_BITWISE)) or is_tensor_read(expr):
            value = self.evaluate(expr.value if isinstance(expr, tirx.Cast) else expr, bindings)
            return tirx.Not(tirx.EQ(value, splat(0.0) if dtype_of(value) == VECTOR else splat(0, "int64")))
        if type(expr) not in _COMPARISONS:
            raise NotImplementedError(f"the CPU backend cannot test {expr}")
        left, right = self._position(expr.a, bindings), self._position(expr.b, bindings)
        if left is None or right is None:
            sides = self.evaluate(expr.a, bindings), self.evaluate(expr.b, bindings)
            # TVM's own != is false for a NaN.
            return tirx.Not(tirx.EQ(*sides)) if isinstance(expr, tirx.NE) else type(expr)(*sides)
        if left.base is None and right.base is None:
            return left.map(_COMPARISONS[type(expr)], right)
        if left.is_uniform and right.is_uniform:
            return splat(type(expr)(int64(left.scalar), int64(right.scalar)))
        return type(expr)(left.as_vector(), right.as_vector())

    def _select(self, expr: Expr, bindings: Bindings) -> Expr:
        """As in TVM, both sides may be evaluated, so both must index within bounds."""
        condition = self._condition(expr.condition, bindings)
        if isinstance(condition, tuple) and len(set(condition)) == 1:
            return self.evaluate(expr.true_value if condition[0] else expr.false_value, bindings)
        sides = self.evaluate(expr.true_value, bindings), self.evaluate(expr.false_value, bindings)
        return tirx.Select(_as_mask(condition), *sides)

    def _factors(self, expr: Expr, bindings: Bindings) -> tuple[Expr, Expr] | None:
        """The operands of a float32 product, so that the sum it feeds can be a fused multiply-add."""
        while is_tensor_read(expr):
            tensor, indices = self._read(expr, bindings)
            if self._frame.is_in_memory(tensor) or key(tensor) in self._given:
                return None
            expr, bindings = self._definition(tensor, indices)
        if isinstance(expr, tirx.Mul) and dtype_of(expr) == "float32":
            return self.evaluate(expr.a, bindings), self.evaluate(expr.b, bindings)
        return None

    def _rounded(self, value: Expr, like: Expr) -> Expr:
        return vector.rounded(self._b, value, dtype_of(like))

    def _definition(self, tensor: Tensor, indices: Sequence[Index]) -> tuple[Expr, Bindings]:
        if is_reduction(tensor):
            raise NotImplementedError(f"no schedule places the reduction {tensor.name}")
        return body(tensor), {axis.var: index for axis, index in zip(tensor.op.axis, indices, strict=True)}

    def _read(self, expr: Expr, bindings: Bindings) -> tuple[Tensor, list[Index]]:
        tensor, *index_exprs = expr.args
        indices = [self.integers(index, bindings) for index in index_exprs]
        for index_expr, index, size in zip(index_exprs, indices, self._frame.shape(tensor), strict=True):
            if _comes_from_data(index_expr):
                self._check(index, size)
        return tensor, indices

    def _check(self, index: Index, size: Expr) -> None:
        with self._b.when(tirx.any(int64(index.scalar) < 0, int64(index.scalar) >= size)):
            self._frame.refuse_index()

    def _load_integer(self, tensor: Tensor, indices: Sequence[Index]) -> Expr:
        offset = self._frame.offset(tensor, [index.scalar for index in indices])
        return self._b.read(self._frame.buffer(tensor), offset).astype("int64")

    def _load(self, tensor: Tensor, indices: Sequence[Index]) -> Expr:
        # A vector may lie along an outer axis of length 1, and then only its first lane counts.
        *outer, last = indices
        outer = [
            Index.of(0) if is_constant(size, 1) and not index.is_uniform else index
            for index, size in zip(outer, tensor.shape, strict=False)
        ]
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
            return self._remember((key(tensor), start), outer, lambda: self._load_vector(tensor, offset, count))

        starts = sorted({column - column % LANES for column in columns})
        lanes = [starts.index(column - column % LANES) * LANES + column % LANES for column in columns]
        return vector.shuffle([piece(start) for start in starts], lanes)

    def _load_vector(self, tensor: Tensor, offset: Expr, count: Expr) -> Expr:
        value = vector.widen(self._b.load(self._frame.buffer(tensor), offset, count), element_type(tensor))
        if is_float(tensor) or is_full(count):
            return value
        return tirx.Select(first_lanes(count * self._frame.hidden_one), value, splat(0, "int64"))  # safe to divide by

    def _remember(self, subject: object, indices: Sequence[Index], compute: Callable[[], Expr]) -> Expr:
        entry = (subject, *(index.key for index in indices))
        if entry not in self._memo:
            self._memo[entry] = indices, self._b.let(compute())  # a key hashes variables' addresses, so keep them alive
        return self._memo[entry][1]


class Prefetcher(Evaluator):
    """Asks for the memory that a value is made from. Nothing reads the value, so LLVM removes the arithmetic."""

    def _load_vector(self, tensor: Tensor, offset: Expr, count: Expr) -> Expr:
        self._b.prefetch(self._frame.buffer(tensor), offset)
        return vector.neutral(tirx.Add, element_type(tensor))


def _comes_from_data(index: Expr) -> bool:
    return any(map(is_tensor_read, parts(index)))


def _as_mask(condition: Condition) -> Expr:
    if not isinstance(condition, tuple):
        return condition
    flags = tirx.Shuffle([tirx.const(int(flag), "int32") for flag in condition], list(range(LANES)))
    return tirx.NE(flags, splat(0, "int32"))
