"""Kernels run on PyTorch's own OpenMP threads. Those spin between operators, so a second pool would wait for cores."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from tbe_ops.backends.cpu import kernels


@functools.cache
def _lender() -> Callable[[int], None]:
    library = ctypes.CDLL(torch._C.__file__)  # a look-up also searches the libraries that it needs
    try:
        entries = [
            ctypes.cast(library[name], ctypes.c_void_p).value for name in ("GOMP_parallel", "omp_get_thread_num")
        ]
    except AttributeError:  # a build without OpenMP
        return lambda _: None
    return functools.partial(kernels.launcher().borrow_team, *entries)


def on_torch_threads(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    lend = _lender()
    lend(torch.get_num_threads())
    try:
        return function(**arguments)
    finally:
        lend(0)
