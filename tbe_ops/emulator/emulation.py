"""Entering the stand-in, and the state of one visit."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING

from tbe_ops.core.chips import Chip, find_chip
from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.locations import IMPL, import_impl
from tbe_ops.emulator.tbe import modules

if TYPE_CHECKING:
    from tbe_ops.emulator.tbe.common.op_context import OpContext
    from tbe_ops.emulator.tbe.kernel import Kernel
    from tbe_ops.emulator.tbe.tik.program import TikProgram


@dataclass
class Emulation:
    """One `emulate` block: its chip, and the kernels built in it by kernel name."""

    chip: Chip
    kernels: dict[str, "Kernel | TikProgram"] = field(default_factory=dict)
    _core_type: str = "AiCore"
    _core_limit: int | None = None
    _op_contexts: list["OpContext"] = field(default_factory=list)
    _open_targets: int = 0


_current: ContextVar[Emulation] = ContextVar("emulation")


@contextmanager
def emulate(soc: str | Chip = "Ascend910B1") -> Iterator[Emulation]:
    """Inside the block, `import tbe` gives the stand-in for the chip `soc`.

    Blocks may nest, and each thread has its own. Afterwards `sys.modules` has whichever `tbe` it had before.
    """
    emulation = Emulation(soc if isinstance(soc, Chip) else find_chip(soc))
    token = _current.set(emulation)
    try:
        with modules.installed():
            yield emulation
    finally:
        _current.reset(token)


def current() -> Emulation:
    """The innermost `emulate` block of this thread."""
    emulation = _current.get(None)
    if emulation is None:
        raise RuntimeError("the stand-in for tbe works only inside `with emulate(soc):`, entered by the same thread")
    return emulation


def load_impl(name: str) -> ModuleType:
    """Import a module of impl/, such as "idioms.program", against the stand-in. Call it inside `emulate`."""
    current()
    if not (all(map(str.isidentifier, name.split("."))) and (IMPL / f"{name.replace('.', '/')}.py").is_file()):
        raise ArgumentError(f"there is no module {name} in {IMPL}")
    return import_impl(name)
