"""Compiled kernels and the launcher that calls them, from memory, the disk cache or the compiler."""

import ctypes
import functools
import importlib.util
import platform
import sysconfig
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import numpy as np

from tbe_ops.core.errors import ToolchainError
from tbe_ops.core.interruptions import undisturbed
from tbe_ops.core.kernel_spec import KernelSpec
from tbe_ops.core.locations import IMPL, PACKAGE
from tbe_ops.native import apart, cache, host

NATIVE = PACKAGE / "native" / "runtime"
C_FLAGS = ("-pthread", "-fvisibility=hidden")  # the launcher and the bridge each keep their own runtime


@dataclass(frozen=True)
class Kernel:
    """The addresses of a kernel's two functions; native/runtime.h says what they do."""

    plan: int
    run: int


_kernels: dict[KernelSpec, Kernel] = {}
_compilations = 0
_lock = threading.RLock()  # taken only inside `undisturbed`, so that no forked child finds it held


def compilation_count() -> int:
    """How many kernels this process has compiled. Loading one from the cache does not count."""
    return _compilations


@contextmanager
def compiling() -> Iterator[None]:
    """One compilation at a time, counted."""
    global _compilations
    with undisturbed(), _lock:
        yield
        _compilations += 1


def kernel_for(spec: KernelSpec) -> Kernel:
    if spec not in _kernels:
        with undisturbed(), _lock:
            if spec not in _kernels:
                _kernels[spec] = fetch_kernel(spec, load_kernel)
    return _kernels[spec]


@undisturbed()
def fetch_kernel(spec: KernelSpec, load: Callable[[Path], cache.Loaded]) -> cache.Loaded:
    return cache.fetch(spec.stem, (spec, toolchain_key()), functools.partial(_compile, spec), load)


def load_kernel(library: Path) -> Kernel:
    loaded = ctypes.CDLL(str(library))  # ctypes never unloads a library, so the addresses stay valid
    return Kernel(*(ctypes.cast(loaded[name], ctypes.c_void_p).value or 0 for name in ("plan", "run")))


@functools.cache
def launcher() -> ModuleType:
    """The extension module in native/launcher.c, built on first use."""
    with undisturbed(), _lock:  # racing threads must get the same module
        return _launcher()


@functools.cache
def _launcher() -> ModuleType:
    threads = host.thread_count()
    key = (cache.source_digest(NATIVE), sysconfig.get_config_var("SOABI"), np.__version__, platform.libc_ver())
    module = cache.fetch("launcher", key, _build_launcher, _import_launcher)
    module.set_threads(threads)
    return module


def _build_launcher(library: Path) -> None:
    from importlib.metadata import distribution  # slow to import

    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").is_file():
        raise ToolchainError(f"Python.h is not in {headers}: install Python's headers (python3-dev or python3-devel)")
    sources = sorted(NATIVE.glob("*.c"))
    dlpack = distribution("apache-tvm-ffi").locate_file("tvm_ffi/include")
    host.link_library([*sources, f"-I{headers}", f"-I{np.get_include()}", f"-I{dlpack}", *C_FLAGS], library)


def _import_launcher(library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("tbe_ops_launcher", library)
    assert spec is not None
    return importlib.util.module_from_spec(spec)


def toolchain_key() -> tuple[str, ...]:
    sources = cache.source_digest(IMPL, PACKAGE / "backends" / "cpu", PACKAGE / "emulator" / "tbe")
    return sources, host.instruction_set().name, _tvm_version()


@functools.cache
def _tvm_version() -> str:
    from importlib.metadata import version  # slow to import

    return version("apache-tvm")


def _compile(spec: KernelSpec, library: Path) -> None:
    with compiling():
        if apart.shares_process_with_cann():
            apart.call_apart(_compile_here, spec, library)
        else:
            _compile_here(spec, library)


def _compile_here(spec: KernelSpec, library: Path) -> None:
    from tbe_ops.backends.cpu.codegen.compiler import compile_kernel  # imports TVM

    compile_kernel(spec, host.instruction_set(), library)
