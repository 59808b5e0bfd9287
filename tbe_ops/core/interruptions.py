"""Keeping Ctrl-C and `fork` out of work that cannot be left half done.

Apache TVM registers itself with its C++ library as it is imported, and cannot be imported a second time. A child that
is forked meanwhile inherits locks, Python's import locks among them, without the thread that would release them.
"""

# Their fork hooks take locks that an import may need. Hooks run last to first, so ours must be registered after them.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_busy: set[int] = set()  # the threads inside `undisturbed`; they do not wait for each other
_forking: set[int] = set()  # the threads that wait for them
_changed = threading.Condition()


class _HeldInterrupt:
    """A SIGINT handler that keeps the signal for the program's own handler."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler, self.is_pending, self.passes = handler, False, False

    def __call__(self, *_: object) -> None:
        self.is_pending = True
        if self.passes:
            self.deliver()

    def deliver(self) -> None:
        if self.is_pending:
            self.is_pending = False
            self.handler(signal.SIGINT, None)


def _interrupt_handler() -> object:
    """Only the main thread is ever interrupted."""
    return signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None


@contextmanager
def undisturbed() -> Iterator[None]:
    """Ctrl-C, and a fork in another thread, take effect when the outermost such block ends."""
    thread = threading.get_ident()
    if thread in _busy:
        yield
        return
    held = _HeldInterrupt(handler) if callable(handler := _interrupt_handler()) else None
    if held:
        signal.signal(signal.SIGINT, held)
    try:
        with _changed:
            _busy.add(thread)
        yield
    finally:
        with _changed:
            _busy.discard(thread)
            _changed.notify_all()
            if _forking and not _busy:  # let the fork happen here, before this thread takes other locks
                _changed.wait(1)
        if held:
            signal.signal(signal.SIGINT, held.handler)
            held.deliver()


@contextmanager
def interruptible() -> Iterator[None]:
    """Lets Ctrl-C through again, for a wait on another process, which may never end."""
    if not isinstance(held := _interrupt_handler(), _HeldInterrupt):
        yield
        return
    try:
        held.passes = True
        held.deliver()
        yield
    finally:
        held.passes = False


def _wait_for_other_threads() -> None:
    _changed.acquire()
    _forking.add(threading.get_ident())
    _changed.wait_for(lambda: _busy <= {threading.get_ident()})


def _resume_other_threads() -> None:
    _forking.discard(threading.get_ident())
    _changed.notify_all()
    _changed.release()


def _forget_other_threads() -> None:
    global _changed
    _changed = threading.Condition()
    _forking.clear()
    _busy.intersection_update({threading.get_ident()})


os.register_at_fork(
    before=_wait_for_other_threads, after_in_parent=_resume_other_threads, after_in_child=_forget_other_threads
)
