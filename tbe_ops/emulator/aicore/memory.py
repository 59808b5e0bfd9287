"""Byte-addressed memories, each with a shadow that says which bytes are defined."""

from typing import NamedTuple

import numpy as np

from tbe_ops.emulator.tbe.tik.program import BLOCK, Buffer, Pattern, round_up
from tbe_ops.emulator.tbe.tik.trap import Location, Trap

POISON = 0xFF  # NaN in every floating-point type
_NOBODY, _SEVERAL = -1, -2
_READ, _WRITTEN = 1, 2


def select(array: np.ndarray, address: int, pattern: Pattern) -> np.ndarray:
    """A view [*counts, run] of an array that has one entry for each byte."""
    size = array.itemsize
    shape = (*(count for count, _ in pattern.steps), pattern.run)
    strides = (*(stride * size for _, stride in pattern.steps), size)
    return np.ndarray(shape, array.dtype, array.data, (address + pattern.start) * size, strides)


class ShadowedMemory:
    def __init__(self, size: int) -> None:
        self.data = np.full(size, POISON, np.uint8)
        self.defined = np.zeros(size, bool)

    def store(self, data: np.ndarray, address: int = 0) -> None:
        self.data[address : address + data.size] = data
        self.defined[address : address + data.size] = True


class LiveOperand(NamedTuple):
    """One operand of a running instruction."""

    memory: ShadowedMemory
    address: int
    pattern: Pattern
    dtype: np.dtype
    name: str

    @property
    def data(self) -> np.ndarray:
        return select(self.memory.data, self.address, self.pattern)

    @property
    def defined(self) -> np.ndarray:
        return select(self.memory.defined, self.address, self.pattern)


class _Write(NamedTuple):
    address: int
    pattern: Pattern
    location: Location
    core: int


def _join(users: np.ndarray, core: int) -> None:
    if (users != core).any():
        users[...] = np.where((users == _NOBODY) | (users == core), core, _SEVERAL)


class GlobalMemory(ShadowedMemory):
    """One GM tensor of `size` real bytes. The slack up to a whole block may be touched, and starts undefined."""

    def __init__(self, buffer: Buffer, size: int, *, writable: bool) -> None:
        super().__init__(round_up(size, BLOCK))
        self.buffer, self.size, self.writable = buffer, size, writable
        # The core that wrote, that read and that atomically added to each byte since the last barrier
        self._writers, self._readers, self._adders = np.full((3, self.data.size if writable else 0), _NOBODY, np.int32)
        self._has_adders = False
        self._subblock_uses: np.ndarray | None = None  # for each byte, a bit for each Vector core's read and write
        self._undefined_writes: list[_Write] = []

    def synchronise(self) -> None:
        self._writers[:] = self._readers[:] = self._adders[:] = _NOBODY
        self._subblock_uses = None

    def _check_alone(self, users: np.ndarray, core: int, action: str, earlier: str) -> None:
        others = (users != _NOBODY) & (users != core)
        if others.any():
            other = users[others][0]
            who = "other cores" if other == _SEVERAL else f"core {other}"
            raise Trap("race", f"{action} bytes of {self.buffer.name} that {who} {earlier}, with no barrier between")

    def note_read(self, core: int, address: int, pattern: Pattern) -> None:
        if self.writable:
            self._check_alone(select(self._writers, address, pattern), core, "this reads", "wrote")
            if self._has_adders:
                self._check_alone(select(self._adders, address, pattern), core, "this reads", "added to")
            _join(select(self._readers, address, pattern), core)

    def note_write(self, core: int, address: int, pattern: Pattern, location: Location, *, atomic: bool) -> None:
        """Call it once the bytes are written."""
        if not self.writable:
            raise Trap("argument", f"the kernel writes to its input {self.buffer.name}")
        writers = select(self._writers, address, pattern)
        self._check_alone(writers, core, "this writes", "wrote")
        self._check_alone(select(self._readers, address, pattern), core, "this writes", "read")
        if atomic:
            self._has_adders = True
            _join(select(self._adders, address, pattern), core)
        else:
            if self._has_adders:
                self._check_alone(select(self._adders, address, pattern), core, "this writes", "added to")
            writers[...] = core
        if not self.buffer.is_workspace and not select(self.defined, address, pattern).all():
            self._undefined_writes.append(_Write(address, pattern, location, core))

    def note_subblock(self, subblock: int | None, address: int, pattern: Pattern, *, writes: bool) -> None:
        """Nothing orders a block's two Vector cores, except that each takes turns with the Cube core, which is None."""
        if not self.writable:
            return
        if self._subblock_uses is None:
            self._subblock_uses = np.zeros(self.data.size, np.uint8)
        uses = select(self._subblock_uses, address, pattern)
        if subblock is None:  # it has waited for their writes and, if it writes, for their reads
            uses &= 0 if writes else _READ | _READ << 2
            return
        if (uses & (_WRITTEN | _READ * writes) << 2 * (1 - subblock)).any():
            action = "writes" if writes else "reads"
            raise Trap(
                "race", f"this {action} bytes of {self.buffer.name} that the block's other Vector core also uses"
            )
        uses |= (_WRITTEN if writes else _READ) << 2 * subblock

    def check_complete(self, end_of_kernel: Location) -> None:
        """Judged at the end, because a core may write a whole block and then correct its tail."""
        undefined = ~self.defined
        undefined[self.size :] = False
        if not undefined.any():
            return
        for write in reversed(self._undefined_writes):
            if select(undefined, write.address, write.pattern).any():
                cause = f"undefined bytes reach the output {self.buffer.name}"
                if self._has_adders and not self.buffer.zeroed:
                    cause += "; only is_atomic_add=True clears it before an atomic addition"
                trap = Trap("uninitialised", cause, write.location)
                trap.core = write.core
                raise trap
        cause = f"{undefined.sum()} bytes of {self.buffer.name} are never written, from byte {undefined.argmax()}"
        raise Trap("uninitialised", cause, end_of_kernel)
