"""Runs a program on real data, core by core and instruction by instruction."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tbe_ops.core.errors import ArgumentError
from tbe_ops.emulator.aicore.arguments import bind
from tbe_ops.emulator.aicore.memory import GlobalMemory, LiveOperand, ShadowedMemory
from tbe_ops.emulator.aicore.stream import CoreState, Instruction, issue
from tbe_ops.emulator.aicore.units import UNITS, add_atomically
from tbe_ops.emulator.tbe.tik import checks
from tbe_ops.emulator.tbe.tik.arithmetic import DTYPES, UNDEFINED
from tbe_ops.emulator.tbe.tik.program import BARRIERS, BLOCK, CMPMASK, Buffer, Call, TikProgram, round_up
from tbe_ops.emulator.tbe.tik.trap import Trap


class _AiCore(CoreState):
    def __init__(
        self, index: int, program: TikProgram, tensors: Mapping[Buffer, GlobalMemory], scalars: Mapping[str, Any]
    ) -> None:
        super().__init__(index)
        self.tensors = tensors
        self.on_chip = {scope: ShadowedMemory(size) for scope, size in program.usage.items()}
        self.on_chip[CMPMASK.scope], self.bases[CMPMASK] = ShadowedMemory(BLOCK), 0
        self.subblocks = [self.on_chip]  # the memories that each Vector core sees
        if program.has_subblocks:
            own = {scope: ShadowedMemory(self.on_chip[scope].data.size) for scope in ("UB", CMPMASK.scope)}
            self.subblocks.append(self.on_chip | own)
        self.atomic_dtype: str | None = None
        self.instructions: Iterator[Instruction] = issue(program, self, scalars)

    def allocate(self, buffer: Buffer, address: int) -> int:
        for memories in self.subblocks:
            memories[buffer.scope].defined[address : address + round_up(buffer.size, BLOCK)] = False
        return super().allocate(buffer, address)

    def load(self, buffer: Buffer, address: int, dtype: str) -> Any:
        memory = self.tensors.get(buffer) or self.on_chip[buffer.scope]
        span = slice(address, address + DTYPES[dtype].itemsize)
        return memory.data[span].view(DTYPES[dtype]).item() if memory.defined[span].all() else UNDEFINED

    def run(self) -> Call | None:
        """Up to the next barrier, which it returns, or to the end."""
        for instruction in self.instructions:
            call = instruction.form.call
            if call.name in BARRIERS:
                return call
            try:
                self._execute(instruction)
            except Trap as trap:
                trap.location, trap.core = call.location, self.index
                raise
        return None

    def _execute(self, instruction: Instruction) -> None:
        form, addresses, value = instruction
        call, places = form.call, []
        self.on_chip = self.subblocks[form.subblock]
        if call.name == "set_atomic_add":
            self.atomic_dtype = call.options["dtype"]
            return
        if form.patterns[0].end == 0:  # no repeats, rows or columns
            return
        for operand, address, pattern in zip(call.operands, addresses, form.patterns, strict=True):
            if address is UNDEFINED:
                raise Trap("uninitialised", f"an undefined Scalar gives {call.name} its address")
            buffer = operand.buffer
            memory: ShadowedMemory
            if buffer.scope == "GM":
                memory = self.tensors[buffer]
                offset, size = address, memory.data.size
            else:
                memory = self.on_chip[buffer.scope]
                offset, size = address - self.bases[buffer], round_up(buffer.size, BLOCK)
            checks.check_alignment(call, operand, offset)
            checks.check_bounds(call, operand, offset, pattern, size)
            if operand.reads and isinstance(memory, GlobalMemory):
                memory.note_read(self.index, address, pattern)
            if len(self.subblocks) > 1 and isinstance(memory, GlobalMemory):
                subblock = None if call.is_cube_side else form.subblock
                memory.note_subblock(subblock, address, pattern, writes=operand.writes)
            places.append(LiveOperand(memory, address, pattern, DTYPES[operand.dtype], buffer.name))
        checks.check_overlap(form, addresses)
        target = places[0]
        if not (call.operands[0].writes and isinstance(target.memory, GlobalMemory)):
            UNITS[call.name](form, places, value)
            return
        atomic = self.atomic_dtype is not None and call.pipe != "S"
        if atomic:
            checks.check_atomic(call, self.atomic_dtype)
            add_atomically(form, places, value)
        else:
            UNITS[call.name](form, places, value)
        target.memory.note_write(self.index, target.address, target.pattern, call.location, atomic=atomic)


def _check_barrier(program: TikProgram, barrier: Call, waiting: int, blocks: int) -> None:
    chip, workspace = program.chip, barrier.operands[0].buffer if barrier.operands else None
    least, cores = 2 if workspace else 1, chip.ai_cores
    if not least <= blocks <= cores:
        cause = f"a barrier needs {least} to {cores} blocks on {chip.name}, since more run in batches; got {blocks}"
    elif waiting < blocks:
        cause = f"only {waiting} of {blocks} cores reach this barrier"
    elif workspace and workspace.size < blocks * BLOCK:
        cause = f"a barrier of {blocks} cores needs {blocks * BLOCK} bytes, and {workspace.name} has {workspace.size}"
    else:
        return
    raise Trap("barrier", cause, barrier.location)


def _launch(program: TikProgram, tensors: Mapping[Buffer, GlobalMemory], scalars: Mapping[str, Any]) -> None:
    waiting: list[tuple[_AiCore, Call]] = []
    index, blocks = 0, 1
    while index < blocks:
        core = _AiCore(index, program, tensors, scalars)
        if barrier := core.run():
            waiting.append((core, barrier))
        index, blocks = index + 1, max(blocks, core.block_count or 1)
    while waiting:
        _check_barrier(program, waiting[0][1], len(waiting), blocks)
        for tensor in tensors.values():
            tensor.synchronise()
        waiting = [(core, barrier) for core, _ in waiting if (barrier := core.run())]


def simulate(
    program: TikProgram,
    inputs: Sequence[Any],
    outputs: Sequence[int | np.ndarray],
    flowtable: Sequence[Any] | np.ndarray | None = None,
) -> list[np.ndarray]:
    """Run `program`, and return its outputs. Raises `Trap` at the first fault.

    `inputs` are arrays of their real sizes, or numbers for InputScalars; None is an optional input that is absent.
    Each of `outputs` is an array to fill, which is left alone after a trap, or the bytes of a new flat one.
    An array that is also one of `inputs` is updated in place: the kernel gets the same address twice.
    """
    if len(outputs) != len(program.outputs):
        raise ArgumentError(f"kernel {program.name} has {len(program.outputs)} outputs, got {len(outputs)}")
    given, scalars = bind(program, inputs, flowtable)
    tensors, results = {}, []
    for argument in program.inputs + program.flowtable:
        if isinstance(argument, Buffer):
            data = given.get(argument, np.empty(0, np.uint8))
            tensors[argument] = GlobalMemory(argument, data.size, writable=False)
            tensors[argument].store(data)
    for buffer, output in zip(program.outputs, outputs, strict=True):
        dtype = DTYPES[buffer.dtype]
        result = output if isinstance(output, np.ndarray) else np.empty(output, np.uint8).view(dtype)
        if result.dtype != dtype:
            raise ArgumentError(f"kernel {program.name} gives {buffer.name} as {buffer.dtype}, not {result.dtype}")
        results.append(result)
        tensors[buffer] = GlobalMemory(buffer, result.nbytes, writable=True)
        for argument, array in zip(program.inputs, inputs, strict=True):
            if array is output and isinstance(argument, Buffer):
                tensors[argument] = tensors[buffer]
                tensors[buffer].store(given[argument])
    tensors |= {buffer: GlobalMemory(buffer, buffer.size, writable=True) for buffer in program.workspaces}
    for buffer in program.outputs + program.workspaces:
        if buffer.zeroed:
            tensors[buffer].store(np.zeros(tensors[buffer].size, np.uint8))
    with np.errstate(all="ignore"):
        _launch(program, tensors, scalars)
    for buffer in program.outputs:
        tensors[buffer].check_complete(program.location)
    for buffer, result in zip(program.outputs, results, strict=True):
        result[...] = tensors[buffer].data[: result.nbytes].view(result.dtype).reshape(result.shape)
    return results
