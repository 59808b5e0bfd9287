"""A TIK program under construction, with the few idioms that the kernels share."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator, NamedTuple, Sequence

from tbe import tik, tvm
from tbe.common.context import get_context

Tensor = Any  # a tik.Tensor, or an element of one that stands for a start address
Integer = Any  # a Python int, a tik.Scalar or an expression of them

BLOCK_BYTES = 32  # the unit of every transfer, and the alignment of UB and L1
FLOAT32_LANES = 64  # of one vector repeat
FLOAT32_PER_BLOCK = 8
MAX_REPEATS = 255
PIPE_MTE2 = 5  # CANN's number for the pipe that reads GM
UNLIMITED = 2**63 - 1
NOMINAL_LENGTH = 2**60  # of a GM tensor whose size is known only at run time
ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "int32": 4, "int64": 8}


def ceil_div(a: Integer, b: Integer) -> Integer:
    return (a + b - 1) // b


def round_up(a: Integer, b: int) -> Integer:
    return ceil_div(a, b) * b


def per_block(dtype: str) -> int:
    return BLOCK_BYTES // ITEM_BYTES[dtype]


def lane_groups(count: int) -> list[tuple[int, int]]:
    """The start and the mask of each float32 repeat that `count` values need."""
    return [(start, min(FLOAT32_LANES, count - start)) for start in range(0, count, FLOAT32_LANES)]


class HostTiling(NamedTuple):
    """All that the host does before a launch, as data: measure the inputs, then look the first size up in a table.

    The flowtable is the sizes, followed by the table row from its second entry on.
    """

    sizes: list[list[tuple[int, int]]]  # each a product of dimensions, given as (input, axis)
    table: list[list[int]]  # [largest first size, cores, further choices...], ascending, the last UNLIMITED

    def flowtable(self, shapes: Sequence[Sequence[int]]) -> list[int]:
        sizes = [1] * len(self.sizes)
        for index, factors in enumerate(self.sizes):
            for tensor, axis in factors:
                sizes[index] *= shapes[tensor][axis]
        return sizes + next(row[1:] for row in self.table if sizes[0] <= row[0])


def merge_equal_rows(table: list[list[int]]) -> list[list[int]]:
    """Keep the last of each run of rows that make the same choices, and let the final one serve every larger size."""
    kept = [row for row, following in zip(table, table[1:]) if row[1:] != following[1:]]
    return [*kept, [UNLIMITED, *table[-1][1:]]]


class Program:
    """`shapes` are the inputs' shapes if all are known. A static build then has no flowtable, as CANN requires."""

    def __init__(self, tiling: HostTiling, shapes: Sequence[Sequence[int]] | None, has_ub: bool = True) -> None:
        self.tik = tik.Tik()
        self._tiling = tiling
        self._flowtable: Tensor = None
        context = get_context()
        # The host tiles every binary of the dynamic mode, which `opc --op_mode=dynamic` sets even for known shapes.
        if shapes is None or (context is not None and context.get_op_mode() == "dynamic"):
            count = len(tiling.sizes) + len(tiling.table[0]) - 1
            length = round_up(count, per_block("int64"))
            self._flowtable = self.tik.Tensor("int64", [length], tik.scope_gm, "flowtable")
            source = self._flowtable
            if has_ub:  # the usual way, and the only one on a 910A; a 910B's Cube core must read GM itself
                source = self.buffer("flowtable_ub", "int64", length)
                self.tik.data_move(source, self._flowtable, 0, 1, length // per_block("int64"), 0, 0)
            values = [self.let(source[index]) for index in range(count)]
            self._cores = values[len(tiling.sizes)]
        else:
            constants = tiling.flowtable(shapes)
            values = [self.let(value) for value in constants]
            self._cores = constants[len(tiling.sizes)]
        self.sizes, self.choices = values[: len(tiling.sizes)], values[len(tiling.sizes) :]

    def argument(self, name: str, dtype: str) -> Tensor:
        return self.tik.Tensor(dtype, [NOMINAL_LENGTH], tik.scope_gm, name)

    def workspace(self, name: str, dtype: str, length: int) -> Tensor:
        return self.tik.Tensor(dtype, [length], tik.scope_gm, name, is_workspace=True)

    def buffer(self, name: str, dtype: str, length: int, scope: str = tik.scope_ubuf) -> Tensor:
        return self.tik.Tensor(dtype, [length], scope, name)

    def ieee_buffer(self, name: str, length: int) -> Tensor:
        """Of float32 values that the caller's data may take to infinity. The name says so to the simulator."""
        return self.buffer(f"{name}_ieee", "float32", length)

    def zeroed_buffer(self, name: str, dtype: str, length: int) -> Tensor:
        """For a buffer of which instructions read more than was loaded. Stale bits could raise the overflow flag."""
        buffer = self.buffer(name, dtype, length)
        self.clear(buffer, length)
        return buffer

    def clear(self, buffer: Tensor, length: int) -> None:
        lanes = 8 * per_block(buffer.dtype)
        whole = length // lanes
        for first in range(0, whole, MAX_REPEATS):
            self.tik.vector_dup(lanes, buffer[first * lanes], 0, min(MAX_REPEATS, whole - first), 1, 8)
        if length % lanes:
            self.tik.vector_dup(length % lanes, buffer[whole * lanes], 0, 1, 1, 8)

    def store_zeros(self, outputs: Sequence[Tensor], core: Integer) -> None:
        """For outputs of one element, which stand for results that are not computed."""
        if outputs:
            with self.tik.if_scope(core == 0):
                zeros = self.zeroed_buffer("zeros", "float32", FLOAT32_PER_BLOCK)
                for gm in outputs:
                    self.tik.data_move(gm, zeros.reinterpret_cast_to(gm.dtype), 0, 1, 1, 0, 0)

    def let(self, value: Integer) -> Integer:
        """A 64-bit register, so that no offset overflows."""
        scalar = self.tik.Scalar("int64")
        scalar.set_as(value)
        return scalar

    def minimum(self, a: Integer, b: Integer) -> Integer:
        least = self.let(a)
        with self.tik.if_scope(least > b):
            least.set_as(b)
        return least

    def share(self, total: Integer, part: Integer, parts: Integer) -> tuple[Integer, Integer]:
        """The start and the length of one of `parts` nearly equal ranges."""
        start = self.let(total * part // parts)
        return start, self.let(total * (part + 1) // parts - start)

    def loop(self, begin: Integer, end: Integer) -> Any:
        return self.tik.for_range(begin, end, dtype="int64")

    @contextmanager
    def on_each_core(self) -> Iterator[Integer]:
        with self.tik.for_range(0, self._cores, block_num=self._cores) as core:
            yield self.let(core)

    def move_nd_to_nz(self, l1: Tensor, gm: Tensor, *fields: Integer) -> None:
        """data_move_multi_nd2nz, which TIK alone emits without the pipe that synchronisation needs to know."""
        with self.tik.new_stmt_scope():
            self.tik.scope_attr(tvm.thread_axis("cce"), "coproc_scope", PIPE_MTE2)
            self.tik.data_move_multi_nd2nz(l1, gm, *fields)

    def in_turn(self, count: Integer, buffers: Sequence[Any]) -> Iterator[tuple[Integer, Any]]:
        """`for index, buffer in in_turn(...)` is a loop that takes the buffers in turn, so that its rounds overlap.

        The body is written once for each buffer. CANN's synchronisation sees that separate tensors are independent.
        """
        with self.loop(0, ceil_div(count, len(buffers))) as lap:
            for place, buffer in enumerate(buffers):
                index = self.let(lap * len(buffers) + place)
                with self.tik.if_scope(index < count):
                    yield index, buffer

    def build(self, kernel_name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        flowtable = None if self._flowtable is None else [self._flowtable]
        self.tik.BuildCCE(kernel_name=kernel_name, inputs=inputs, outputs=outputs, flowtable=flowtable)
        if flowtable:
            # The build lists the workspaces, since the compiler may add some of its own.
            workspaces = [size for _, size, _ in get_context().get_workspaces()]
            get_context().add_compile_info("tiling", {**self._tiling._asdict(), "workspaces": workspaces})
