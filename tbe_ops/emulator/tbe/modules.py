"""The `tbe` modules of the stand-in, and their place in `sys.modules`."""

import importlib
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# CANN's import path -> the module of this package whose `__all__` it offers. Parents come first.
SOURCES: dict[str, str | None] = {
    "tbe": None,
    "tbe.common": None,
    "tbe.common.context": "common.context",
    "tbe.common.context.op_context": "common.op_context",
    "tbe.common.platform": "common.platform",
    "tbe.common.register": "common.register",
    "tbe.common.utils": None,
    "tbe.common.utils.para_check": "common.para_check",
    "tbe.common.utils.shape_util": "common.shape_util",
    "tbe.dsl": "dsl",
    "tbe.tik": "tik.api",
    "tbe.tvm": "tvm_api",
    "tbe.tvm.expr": "expr",
    "tbe.tvm.target": "target",
}
# CANN has these as attributes of their parent, and an import statement does not find them.
_ALIASES = ("tbe.tvm.expr",)


class _StandIn(ModuleType):
    """Shows its source's public names and nothing else. The source is imported on first use."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__spec__ = ModuleSpec(name, None, is_package=True)
        self.__path__ = []

    def __getattr__(self, name: str) -> Any:
        # Tools probe every entry of sys.modules for names such as __file__; that must not import TVM.
        if name == "__all__" or not name.startswith("_"):
            source = SOURCES[self.__name__]
            module = importlib.import_module(f"{__package__}.{source}") if source else None
            offered = module.__all__ if module else []
            if name == "__all__":
                return list(offered)
            if name in offered:
                return getattr(module, name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r} in the stand-in for CANN")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.__all__]


def _make_modules() -> dict[str, ModuleType]:
    modules: dict[str, ModuleType] = {}
    for path in SOURCES:
        modules[path] = _StandIn(path)
        parent, _, name = path.rpartition(".")
        if parent:
            setattr(modules[parent], name, modules[path])
    return {path: module for path, module in modules.items() if path not in _ALIASES}


_MODULES = _make_modules()
_lock = threading.Lock()
_users = 0
_displaced: dict[str, ModuleType] = {}


def _swap_in(modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
    """Make `modules` the whole of the `tbe` package, and return what was there."""
    previous = {name: sys.modules.pop(name) for name in list(sys.modules) if name == "tbe" or name.startswith("tbe.")}
    sys.modules.update(modules)
    return previous


@contextmanager
def installed() -> Iterator[None]:
    """Keep the stand-in importable until the last thread that needs it has left."""
    global _users, _displaced
    with _lock:
        if _users == 0:
            _displaced = _swap_in(_MODULES)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _swap_in(_displaced)
