"""A program's instruction streams without its tensor data."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tbe_ops.emulator.aicore.arguments import as_bytes, bind
from tbe_ops.emulator.aicore.stream import CoreState, Instruction, issue
from tbe_ops.emulator.tbe.tik.arithmetic import DTYPES
from tbe_ops.emulator.tbe.tik.program import BLOCK, Buffer, TikProgram, round_up

_COPIES = ("data_move", "data_move_pad")


class _SparseCore(CoreState):
    """Holds only what came from a known GM tensor or a Scalar. Everything else reads as 0."""

    def __init__(self, index: int, known: dict[Buffer, np.ndarray]) -> None:
        super().__init__(index)
        self.contents = dict(known)

    def _bytes(self, buffer: Buffer, address: int, size: int) -> np.ndarray:
        offset = address - self.bases.get(buffer, 0)
        return self.contents[buffer][offset : offset + size]

    def _write(self, buffer: Buffer, address: int, data: np.ndarray) -> None:
        if buffer not in self.contents:
            self.contents[buffer] = np.zeros(round_up(buffer.size, BLOCK), np.uint8)
        target = self._bytes(buffer, address, data.size)
        target[:] = data[: target.size]

    def load(self, buffer: Buffer, address: int, dtype: str) -> Any:
        size = DTYPES[dtype].itemsize
        if buffer in self.contents and (data := self._bytes(buffer, address, size)).size == size:
            return data.view(DTYPES[dtype]).item()
        return 0

    def follow(self, instruction: Instruction) -> None:
        form, addresses, value = instruction
        target = form.call.operands[0]
        if target.buffer.scope != "UB":
            return
        if form.call.name == "scalar_store":
            if isinstance(value, int | float):
                self._write(target.buffer, addresses[0], as_bytes(np.array(value).astype(DTYPES[target.dtype])))
        elif (source := form.call.operands[1].buffer) in self.contents:
            (count, target_stride), (_, source_stride) = (pattern.steps[0] for pattern in form.patterns)
            for burst in range(count):
                data = self._bytes(source, addresses[1] + burst * source_stride, form.patterns[1].run)
                self._write(target.buffer, addresses[0] + burst * target_stride, data)


class Trace:
    """Only the flowtable and the `inputs` that are not None are real. Fields are checked; addresses are not."""

    def __init__(
        self,
        program: TikProgram,
        flowtable: Sequence[Any] | np.ndarray | None = None,
        inputs: Sequence[Any] | None = None,
    ) -> None:
        self.program = program
        self._known, self._scalars = bind(program, inputs or [None] * len(program.inputs), flowtable)

    @cached_property
    def block_count(self) -> int:
        """How many blocks are launched. Those beyond the chip's cores run in later batches."""
        core = _SparseCore(0, self._known)
        for _ in self._issue(core):
            if core.block_count:
                break
        return core.block_count or 1

    def instructions(self, block: int) -> Iterator[Instruction]:
        return self._issue(_SparseCore(block, self._known))

    def _issue(self, core: _SparseCore) -> Iterator[Instruction]:
        followed = (*_COPIES, "scalar_store")
        for instruction in issue(self.program, core, self._scalars):
            if instruction.form.call.name in followed:
                core.follow(instruction)
            yield instruction
