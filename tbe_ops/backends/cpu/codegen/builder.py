"""Writing TIR functions as straight-line Python: loops and branches are `with` blocks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tbe_ops.backends.cpu.codegen import llvm_functions
from tbe_ops.emulator.apache_tvm import tirx, tvm
from tbe_ops.native.host import InstructionSet

Expr = Any  # a TIR expression; an integer one may also be a Python int
Buffer = Any

# One vector type for every CPU: LLVM splits it over two AVX2 or four NEON registers. It is also Ascend's block size.
LANES = 16
VECTOR = f"float32x{LANES}"
VECTOR_BYTES = 4 * LANES


def int64(value: Expr) -> Expr:
    return tirx.const(value, "int64") if isinstance(value, int) else value


def dtype_of(expr: Expr) -> str:
    return str(expr.ty.dtype)


def splat(value: Expr, dtype: str = "float32") -> Expr:
    return tirx.Broadcast(tirx.const(value, dtype) if isinstance(value, int | float) else value, LANES)


def _known(*values: Expr) -> bool:
    return all(isinstance(value, int) for value in values)


def _is_power_of_two(value: Expr) -> bool:
    return isinstance(value, int) and value.bit_count() == 1


# Sizes and indices are never negative, so a shift or a truncating division serves, and both are cheaper.
def div(a: Expr, b: Expr) -> Expr:
    if not _known(a) and _is_power_of_two(b):
        return a >> int64(b.bit_length() - 1)
    return a // b if _known(a, b) else tirx.truncdiv(int64(a), int64(b))


def mod(a: Expr, b: Expr) -> Expr:
    if not _known(a) and _is_power_of_two(b):
        return a & int64(b - 1)
    return a % b if _known(a, b) else tirx.truncmod(int64(a), int64(b))


def floor_divmod(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Python's `divmod`, for scalars of any sign."""
    if _known(a, b) or _is_power_of_two(b):
        return div(a, b), mod(a, b)
    quotient, rest = div(a, b), mod(a, b)
    is_rounded_up = tirx.all(tirx.NE(rest, int64(0)), (rest ^ int64(b)) < 0)
    return choose(is_rounded_up, quotient - 1, quotient), choose(is_rounded_up, rest + b, rest)


def ceil_div(a: Expr, b: Expr) -> Expr:
    return div(a + (b - 1), b)


def minimum(a: Expr, b: Expr) -> Expr:
    return min(a, b) if _known(a, b) else tirx.min(int64(a), int64(b))


def maximum(a: Expr, b: Expr) -> Expr:
    return max(a, b) if _known(a, b) else tirx.max(int64(a), int64(b))


def clamp(value: Expr, low: Expr, high: Expr) -> Expr:
    return maximum(minimum(value, high), low)


def choose(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    if isinstance(condition, bool):
        return if_true if condition else if_false
    return tirx.Select(
        condition.asobject() if hasattr(condition, "asobject") else condition, int64(if_true), int64(if_false)
    )


def pointer_type(dtype: str = "void") -> Any:
    return tvm.ir.PointerType(tvm.ir.PrimType(dtype))


class TirBuilder:
    def __init__(self, isa: InstructionSet) -> None:
        self.isa = isa
        self._blocks: list[list[Any]] = [[]]
        self._called: set[str] = set()

    def emit(self, statement: Any) -> None:
        self._blocks[-1].append(statement)

    def let(self, value: Expr, name: str = "v") -> Expr:
        """Compute `value` here, once."""
        if isinstance(value, int | tirx.Var):
            return value
        if isinstance(value, tirx.IntImm):
            return int(value)
        if dtype_of(value) != "bool" and not isinstance(value, tvm.ir.TensorLoad):
            # TVM's code generator substitutes bound values into each other, which takes exponential time. It does
            # not look through memory, and LLVM removes the detour.
            slot = self.variables(1, dtype_of(value), name)
            self.assign(slot, 0, value)
            return self.read(slot, 0)
        variable = tirx.Var(name, value.ty)
        self.emit(tirx.Bind(variable, value))
        return variable

    def view(self, pointer: Expr, dtype: str, name: str) -> Buffer:
        """The memory at `pointer` as a flat array that need only be aligned to its elements."""
        alignment = tvm.DataType(dtype).bits // 8
        buffer = tirx.decl_buffer((int64(2**62),), dtype, name, data_alignment=alignment, layout=None)
        self.emit(tirx.DeclBuffer(buffer, data=tirx.reinterpret(pointer_type(dtype), pointer)))
        return buffer

    def variables(self, count: int, dtype: str = VECTOR, name: str = "acc") -> Buffer:
        """An array on the stack. LLVM keeps it in registers if every index is a constant."""
        buffer = tirx.decl_buffer((count,), dtype, name, scope="local", layout=None)
        self.emit(tirx.AllocBuffer(buffer))
        return buffer

    def assign(self, buffer: Buffer, index: Expr, value: Expr) -> None:
        self.emit(tirx.BufferStore(buffer, int64(value), [int64(index)]))

    def read(self, buffer: Buffer, index: Expr) -> Expr:
        return self.let(tirx.BufferLoad(buffer, [int64(index)]))

    def load(self, buffer: Buffer, offset: Expr, count: Expr = LANES) -> Expr:
        """A vector of which only the first `count` lanes touch memory; the rest are undefined."""
        ramp = tirx.Ramp(int64(offset), int64(1), LANES)
        if is_full(count):
            return self.let(tirx.BufferLoad(buffer, [ramp]))
        return self.let(tirx.op.masked_load(f"{buffer.ty.dtype.dtype}x{LANES}", buffer, ramp, first_lanes(count)))

    def store(self, buffer: Buffer, offset: Expr, value: Expr, count: Expr = LANES) -> None:
        ramp = tirx.Ramp(int64(offset), int64(1), LANES)
        if is_full(count):
            self.emit(tirx.BufferStore(buffer, value, [ramp]))
        else:
            self.emit(tirx.Evaluate(tirx.op.masked_store(buffer, value, ramp, first_lanes(count))))

    def store_apart(self, buffer: Buffer, offset: Expr, value: Expr, lanes: int, stride: int) -> None:
        """A vector in pieces of so many lanes, which start `stride` elements apart."""
        for piece, first in enumerate(range(0, LANES, lanes)):
            part = tirx.Shuffle([value], [tirx.const(first + lane, "int32") for lane in range(lanes)])
            self.emit(tirx.BufferStore(buffer, part, [tirx.Ramp(int64(offset + piece * stride), int64(1), lanes)]))

    def stream(self, buffer: Buffer, offset: Expr, value: Expr) -> None:
        """Store past the caches, to an address that is a multiple of 16."""
        words = tvm.DataType(dtype_of(value)).bits * LANES // 32
        bits = tirx.reinterpret(f"int32x{words}", value)
        self.emit(tirx.Evaluate(self.call("int32", f"stream{words}", address(buffer, offset), bits)))

    def call(self, dtype: str, name: str, *arguments: Expr) -> Expr:
        """One of the functions in llvm_functions.py."""
        self._called.add(name)
        return tirx.call_extern(dtype, name, *arguments)

    def prefetch(self, buffer: Buffer, offset: Expr) -> None:
        """Ask for the cache line at `offset` to be brought to L2. It may lie outside the buffer."""
        read, locality, data = (tirx.const(flag, "int32") for flag in (0, 2, 1))
        self.emit(
            tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address(buffer, offset), read, locality, data))
        )

    def leave(self) -> None:
        self.emit(tirx.Return(tirx.const(0, "int32")))  # the only value that TVM lets a function return

    @contextmanager
    def loop(self, begin: Expr, end: Expr, step: Expr = 1, name: str = "i") -> Iterator[Expr]:
        """`for index in range(begin, end, step)`"""
        begin = self.let(begin)
        trips = self.let(ceil_div(end - begin, step))
        if _known(trips) and trips == 1:
            yield begin
            return
        trip = tirx.Var(name, "int64")
        self._blocks.append([])
        yield self.let(begin + trip * step, name)
        body = self._close()
        self.emit(tirx.For(trip, int64(0), int64(trips), tirx.ForKind.SERIAL, body))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self._blocks.append([])
        yield
        body = self._close()
        self.emit(tirx.IfThenElse(tvm.runtime.convert(condition), body, None))

    def branches(self, condition: Expr) -> Iterator[bool]:
        """`for taken in branches(c): ...` writes the body for each outcome that `c` can have."""
        if isinstance(condition, int):
            yield bool(condition)
            return
        bodies = []
        for taken in (True, False):
            self._blocks.append([])
            yield taken
            bodies.append(self._close())
        self.emit(tirx.IfThenElse(tvm.runtime.convert(condition), *bodies))

    def vectors(self, begin: Expr, end: Expr) -> Iterator[tuple[Expr, Expr]]:
        """The start and the lane count of each whole vector from `begin` to `end`, then of the partial one."""
        left = self.let(mod(end - begin, LANES))
        with self.loop(begin, end - left, LANES) as start:
            yield start, LANES
        for partial in self.branches(left > 0):
            if partial:
                yield self.let(end - left), left

    @contextmanager
    def walk(self, extents: Sequence[Expr], begin: Expr, end: Expr) -> Iterator[list[Expr]]:
        """The indices of positions `begin` to `end` of a row-major grid, dividing only once a line."""
        with self.lines(extents, begin, end) as (line, first, last), self.loop(first, last) as index:
            yield [*line, index]

    @contextmanager
    def lines(self, extents: Sequence[Expr], begin: Expr, end: Expr) -> Iterator[tuple[list[Expr], Expr, Expr]]:
        """The outer loop of `walk`: a line's indices, and the range of its last index."""
        *outer, width = extents
        with self.loop(div(begin, width), ceil_div(end, width), name="line") as line:
            indices, rest = [], line
            for extent in reversed(outer[1:]):
                indices.append(self.let(mod(rest, extent)))
                rest = self.let(div(rest, extent))
            indices = [rest, *reversed(indices)] if outer else []
            yield indices, self.let(maximum(begin - line * width, 0)), self.let(minimum(end - line * width, width))

    def function(self, name: str, parameters: Sequence[Expr]) -> Any:
        self.leave()
        body = self._close()
        if self._called:
            body = tirx.AttrStmt(
                int64(0), "pragma_import_llvm", tvm.ir.StringImm(llvm_functions.source(self._called)), body
            )
        return tirx.PrimFunc(parameters, body, tvm.ir.PrimType("int32")).with_attr("global_symbol", name)

    def _close(self) -> Any:
        statements = self._blocks.pop() or [tirx.Evaluate(0)]
        return tirx.SeqStmt(statements) if len(statements) > 1 else statements[0]


def address(buffer: Buffer, offset: Expr) -> Expr:
    return tirx.address_of(tirx.BufferLoad(buffer, [int64(offset)]))


def is_full(count: Expr) -> bool:
    return isinstance(count, int) and count == LANES


def first_lanes(count: Expr) -> Expr:
    lane = tirx.Ramp(tirx.const(0, "int32"), tirx.const(1, "int32"), LANES)
    return tirx.LT(lane, splat(tirx.Cast("int32", int64(count))))
