"""A second Python process, for work that needs the stand-in for `tbe` or Apache TVM while real CANN is in this one.

Under torch_npu, CANN's compiler imports its own `tbe` and `tvm` into the user's interpreter, from another thread.
"""

import atexit
import functools
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from tbe_ops.core.errors import ToolchainError
from tbe_ops.core.interruptions import interruptible, undisturbed

Result = TypeVar("Result")

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _serve; _serve()"
_PATH = [os.path.abspath(entry) for entry in sys.path]  # before CANN adds to it
_lock = threading.Lock()  # taken only inside `undisturbed`, so that no forked child finds it held


def shares_process_with_cann() -> bool:
    return "torch_npu" in sys.modules


def call_apart(function: Callable[..., Result], *arguments: Any) -> Result:
    """What `function` returns or raises in the other process, which starts on first use. All of it must pickle."""
    request = pickle.dumps((function, arguments))
    with undisturbed(), _lock:
        worker = _worker(os.getpid())
        try:
            with interruptible():
                worker.stdin.write(request)
                worker.stdin.flush()
                error, result = pickle.load(worker.stdout)
        except BaseException as cause:  # a late answer must not be taken for that of the next call
            _worker.cache_clear()
            _stop(worker)
            if isinstance(cause, EOFError | BrokenPipeError):
                raise ToolchainError(f"the process that ran {function.__name__} for tbe-ops has died") from None
            raise
    if error:
        raise error
    return result


@functools.cache
def _worker(parent: int) -> Any:
    """A forked child gets one of its own. Ctrl-C in the terminal does not reach it."""
    command = [sys.executable, "-c", _START, *_PATH]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    atexit.register(lambda: _stop(worker) if os.getpid() == parent else None)
    return worker


def _stop(worker: Any) -> None:
    worker.kill()
    with suppress(BrokenPipeError), worker:  # closes the pipes, and waits
        pass


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the work prints is no answer
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = pickle.dumps((None, function(*arguments)))
        except Exception as error:
            answer = pickle.dumps((error, None))
        answers.write(answer)
        answers.flush()
