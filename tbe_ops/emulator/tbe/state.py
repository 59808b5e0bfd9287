"""The state of one `emulate` block, which every part of the stand-in reads."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tbe_ops.core.chips import Chip


@dataclass
class Emulation:
    """One `emulate` block: its chip, and the kernels built in it by kernel name."""

    chip: Chip
    kernels: dict[str, Any] = field(default_factory=dict)  # a DslKernel or a TikProgram each
    _core_type: str = "AiCore"
    _core_limit: int | None = None
    _op_contexts: list[Any] = field(default_factory=list)
    _open_targets: int = 0


innermost: ContextVar[Emulation] = ContextVar("emulation")


def current() -> Emulation:
    """The innermost `emulate` block of this thread."""
    emulation = innermost.get(None)
    if emulation is None:
        raise RuntimeError("the stand-in for tbe works only inside `with emulate(soc):`, entered by the same thread")
    return emulation
