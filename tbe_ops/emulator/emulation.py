"""Entering the stand-in."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import TypeVar

from tbe_ops.core.chips import Chip, find_chip
from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.locations import IMPL, import_impl
from tbe_ops.emulator.tbe import modules
from tbe_ops.emulator.tbe.state import Emulation, current, innermost

__all__ = ["Emulation", "current", "emulate", "entered", "load_impl"]

AnyEmulation = TypeVar("AnyEmulation", bound=Emulation)


def emulate(soc: str | Chip = "Ascend910B1") -> AbstractContextManager[Emulation]:
    """Inside the block, `import tbe` gives the stand-in for the chip `soc`. `tbe_ops.emulate` also runs kernels."""
    return entered(Emulation, soc)


@contextmanager
def entered(kind: type[AnyEmulation], soc: str | Chip) -> Iterator[AnyEmulation]:
    emulation = kind(soc if isinstance(soc, Chip) else find_chip(soc))
    token = innermost.set(emulation)
    try:
        with modules.installed():
            yield emulation
    finally:
        innermost.reset(token)


def load_impl(name: str) -> ModuleType:
    """Import a module of impl/, such as "idioms.program", against the stand-in. Call it inside `emulate`."""
    current()
    if not (all(map(str.isidentifier, name.split("."))) and (IMPL / f"{name.replace('.', '/')}.py").is_file()):
        raise ArgumentError(f"there is no module {name} in {IMPL}")
    return import_impl(name)
