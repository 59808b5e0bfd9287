"""The one place that imports Apache TVM, and undoes what that import does to the rest of the process."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tbe_ops.core.interruptions import undisturbed

__all__ = ["structural_hash", "te", "tirx", "tvm"]

_NO_TORCH_BRIDGE = "TVM_FFI_DISABLE_TORCH_C_DLPACK"


class _TorchHider:
    """An import finder for which PyTorch is absent, but only in the thread that made it."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch" and threading.get_ident() == self._thread:
            raise ModuleNotFoundError("PyTorch is hidden while Apache TVM loads", name=name)


@contextmanager
def _contained() -> Iterator[None]:
    """tvm_ffi imports PyTorch (seconds) and may compile a bridge to it; tvm's excepthook kills child processes."""
    hider = _TorchHider()
    excepthook = sys.excepthook
    was_set = _NO_TORCH_BRIDGE in os.environ
    os.environ.setdefault(_NO_TORCH_BRIDGE, "1")
    # New lists, because another thread may be walking the old one.
    sys.meta_path = [hider, *sys.meta_path]
    try:
        yield
    finally:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not hider]
        sys.excepthook = excepthook
        if not was_set:
            os.environ.pop(_NO_TORCH_BRIDGE, None)


with undisturbed(), _contained():
    import tvm
    from tvm import te, tirx
    from tvm_ffi import structural_hash
