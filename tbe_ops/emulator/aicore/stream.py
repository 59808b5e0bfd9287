"""From a program to the instructions that one core issues, with every address and field resolved."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from tbe_ops.emulator.tbe.tik import arithmetic
from tbe_ops.emulator.tbe.tik.program import (
    SUBBLOCKS,
    Allocate,
    Assign,
    Branch,
    Buffer,
    Call,
    Loop,
    ResolvedCall,
    ScalarArgument,
    Statement,
    TikProgram,
)
from tbe_ops.emulator.tbe.tik.trap import Location, Trap

MAX_BLOCKS = 65535
_SOURCE_NAME = "<TIK program>"


class Extent(NamedTuple):
    buffer: Buffer
    start: int
    end: int


class Instruction(NamedTuple):
    form: ResolvedCall
    addresses: tuple[int, ...]  # one for each operand: within its on-chip memory, or within its GM tensor
    value: Any  # the scalar operand, or None

    def extents(self, *, written: bool) -> list[Extent]:
        """The bounds of what is written, or of what is read."""
        return [
            Extent(operand.buffer, address + pattern.start, address + pattern.end)
            for operand, address, pattern in zip(
                self.form.call.operands, self.addresses, self.form.patterns, strict=True
            )
            if (operand.writes if written else operand.reads) and pattern.end > pattern.start
        ]


class CoreState:
    """What a running program asks of the core under it."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.block_count: int | None = None  # known once the multi-core loop is reached
        self.bases: dict[Buffer, int] = {}  # the address of each on-chip tensor's current copy

    def allocate(self, buffer: Buffer, address: int) -> int:
        self.bases[buffer] = address
        return address

    def load(self, buffer: Buffer, address: int, dtype: str) -> Any:
        raise NotImplementedError

    def own_block(self, block_count: int) -> range:
        if not 1 <= block_count <= MAX_BLOCKS:
            raise Trap("field", f"block_num must be from 1 to {MAX_BLOCKS}, got {block_count}")
        self.block_count = block_count
        return range(self.index, min(self.index + 1, block_count))


class _ResolvedCalls(dict[tuple[int, ...], ResolvedCall]):
    """Checks and measures each combination of a call's fields once."""

    def __init__(self, call: Call, subblock: int = 0) -> None:
        self.call, self.subblock = call, subblock

    def __missing__(self, values: tuple[int, ...]) -> ResolvedCall:
        form = self[values] = self.call.resolve(dict(zip(self.call.fields, values, strict=True)), self.subblock)
        return form


class _Translation:
    """The program as one Python generator function."""

    def __init__(self, program: TikProgram) -> None:
        self.names: dict[str, Any] = {**arithmetic.NAMES, "new": tuple.__new__, "Instruction": Instruction}
        self.lines: list[str] = []
        self.locations: list[Location] = []
        self._subblock: str | None = None  # the variable of the sub-block loop that is being translated
        self._emit(0, "def run(core, scalars):", program.location)
        self._emit(1, "yield from ()", program.location)
        for argument in program.arguments:
            if isinstance(argument, ScalarArgument):
                self._emit(1, f"{argument.variable} = scalars[{argument.name!r}]", program.location)
        self._body(program.body, 1, ())
        exec(compile("\n".join(self.lines), _SOURCE_NAME, "exec"), self.names)
        self.run: Callable[[CoreState, Mapping[str, Any]], Iterator[Instruction]] = self.names["run"]

    def _emit(self, depth: int, line: str, location: Location) -> None:
        self.lines.append(" " * depth + line)
        self.locations.append(location)

    def _constant(self, value: object) -> str:
        name = f"constant_{id(value)}"
        self.names[name] = value
        return name

    def _body(self, body: list[Statement], depth: int, threaded: tuple[Loop, ...]) -> None:
        if not body:
            self._emit(depth, "pass", self.locations[-1])
        for statement in body:
            match statement:
                case Call():
                    self._call(statement, depth)
                case Assign(variable, value, location):
                    self._emit(depth, f"{variable} = {value}", location)
                case Allocate(buffer):
                    copies = [f"{loop.variable}_thread * {loop.copy_strides[buffer.scope]}" for loop in threaded]
                    arguments = f"{self._constant(buffer)}, {' + '.join([str(buffer.address), *copies])}"
                    self._emit(depth, f"base_{id(buffer)} = core.allocate({arguments})", buffer.location)
                case Loop():
                    self._loop(statement, depth, threaded)
                case Branch(arms):
                    for index, arm in enumerate(arms):
                        self._emit(depth, f"{'elif' if index else 'if'} {arm.condition}:", arm.location)
                        self._body(arm.body, depth + 1, threaded)

    def _loop(self, loop: Loop, depth: int, threaded: tuple[Loop, ...]) -> None:
        name = loop.variable
        values = f"core.own_block({loop.end})" if loop.multi_core else f"range({loop.begin}, {loop.end})"
        if loop.threads > 1:
            self._emit(depth, f"for {name}_thread, {name} in enumerate({values}):", loop.location)
            self._emit(depth + 1, f"{name}_thread %= {loop.threads}", loop.location)
            threaded = (*threaded, loop)
        else:
            self._emit(depth, f"for {name} in {values}:", loop.location)
        outer, self._subblock = self._subblock, name if loop.over_subblocks else self._subblock
        self._body(loop.body, depth + 1, threaded)
        self._subblock = outer

    def _call(self, call: Call, depth: int) -> None:
        addresses = [
            operand.offset
            if operand.buffer.scope in ("GM", "CMPMASK")
            else f"base_{id(operand.buffer)} + {operand.offset}"
            for operand in call.operands
        ]
        if self._subblock:
            forms = f"{self._constant([_ResolvedCalls(call, index) for index in range(SUBBLOCKS)])}[{self._subblock}]"
        else:
            forms = self._constant(_ResolvedCalls(call))
        form = f"{forms}[({''.join(f'{code}, ' for code in call.fields.values())})]"
        operands = "".join(f"{address}, " for address in addresses)
        self._emit(depth, f"yield new(Instruction, ({form}, ({operands}), {call.value}))", call.location)
        if call.result:
            source = call.operands[0]
            arguments = f"{self._constant(source.buffer)}, {addresses[0]}, {source.dtype!r}"
            self._emit(depth, f"{call.result} = core.load({arguments})", call.location)


_translate = lru_cache(maxsize=64)(_Translation)


def issue(program: TikProgram, core: CoreState, scalars: Mapping[str, Any]) -> Iterator[Instruction]:
    """The instructions of one core in program order. Every core also runs what is outside the multi-core loop.

    A scalar load reads `core` when the next instruction is asked for, so act on each before taking the next.
    """
    translation = _translate(program)
    try:
        yield from translation.run(core, scalars)
    except Trap as trap:
        frames = traceback.walk_tb(trap.__traceback__)
        line = next(line for frame, line in frames if frame.f_code.co_filename == _SOURCE_NAME)
        trap.location, trap.core = translation.locations[line - 1], core.index
        raise
