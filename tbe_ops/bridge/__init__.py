"""The CPU kernels behind the C interface in tbe_bridge.h, for the frameworks' native operators."""

import ctypes
import functools
import os
import platform
import sys
from pathlib import Path

from tbe_ops.backends.cpu.kernels import C_FLAGS, NATIVE
from tbe_ops.core.locations import PACKAGE
from tbe_ops.native import cache, host

INCLUDE = Path(__file__).parent


@functools.cache
def load() -> ctypes.CDLL:
    """Build the bridge if need be, and make its functions visible to every library that is loaded afterwards.

    An adapter's library includes tbe_bridge.h and leaves those functions undefined.
    """
    key = (cache.source_digest(NATIVE, INCLUDE), platform.machine(), platform.libc_ver())
    bridge = cache.fetch("bridge", key, _build, lambda path: ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL))
    # The resolver must import this very package, wherever it was found.
    search_path = [str(PACKAGE.parent), *filter(None, sys.path)]
    program = "import sys; sys.path[:] = sys.argv[1:]; from tbe_ops.bridge.resolver import serve; serve()"
    command = [*map(os.fsencode, [sys.executable, "-c", program, *search_path]), None]
    bridge.tbe_configure((ctypes.c_char_p * len(command))(*command), host.thread_count())
    return bridge


def _build(library: Path) -> None:
    runtime: list[str | Path] = ["-x", "c", NATIVE / "runtime.c", "-x", "c", NATIVE / "memory.c"]
    host.link_library(
        [*runtime, "-x", "c++", INCLUDE / "bridge.cc", f"-iquote{NATIVE}", *C_FLAGS, "-ldl"], library, "C++"
    )
