"""`tbe.tvm.target`."""

from collections.abc import Iterator
from contextlib import contextmanager

from tbe_ops.emulator.tbe.state import current

__all__ = ["cce"]


@contextmanager
def cce() -> Iterator[None]:
    """The target that `auto_schedule` must be called under."""
    emulation = current()
    emulation._open_targets += 1
    try:
        yield
    finally:
        emulation._open_targets -= 1
