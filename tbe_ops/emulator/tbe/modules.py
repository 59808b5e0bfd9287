"""The `tbe` and `te` modules of the stand-in, and their place in `sys.modules`."""

import functools
import importlib
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tbe_ops.core.interruptions import undisturbed

# CANN's import path -> the module of this package whose `__all__` it offers. Parents come first.
SOURCES: dict[str, str | None] = {
    "tbe": None,
    "tbe.common": None,
    "tbe.common.context": "common.context",
    "tbe.common.context.op_context": "common.op_context",
    "tbe.common.platform": "common.platform",
    "tbe.common.platform.platform_info": "common.platform",
    "tbe.common.register": "common.register",
    "tbe.common.utils": None,
    "tbe.common.utils.para_check": "common.para_check",
    "tbe.common.utils.shape_util": "common.shape_util",
    "tbe.dsl": "dsl",
    "tbe.dsl.api": "dsl",
    "tbe.tik": "tik.api",
    "tbe.tvm": "tvm_api",
    "tbe.tvm.expr": "expr",
    "tbe.tvm.target": "target",
    "tbe.tvm.topi": None,
    "tbe.tvm.topi.generic": "dsl",
    "te": None,
    "te.lang": None,
    "te.lang.cce": "legacy.cce",
    "te.platform": "legacy.platform",
    "te.platform.cce_conf": "legacy.platform",
    "te.platform.cce_intrin": "common.platform",
    "te.platform.cce_params": "common.platform",
    "te.platform.fusion_manager": "legacy.fusion_manager",
    "te.tik": "tik.api",
    "te.tvm": "tvm_api",
    "te.tvm.expr": "expr",
    "te.tvm.target": "target",
    "te.utils": None,
    "te.utils.para_check": "common.para_check",
    "te.utils.shape_util": "common.shape_util",
}
# Where CANN's module has only some of the source's names, a pattern for those.
_PARTS = {
    "tbe.tvm.topi.generic": "auto_schedule",
    "te.platform.cce_conf": "(?!scope_|BLOCK_|VECTOR_|C0_).*",
    "te.platform.cce_intrin": "get_bit_len",
    "te.platform.cce_params": "(scope|BLOCK|VECTOR|C0)_.*",
    "te.utils.para_check": "(?!DIM_LIMIT_INT64).*",
    "te.utils.shape_util": "(?!variable_shape|unify_broadcast_shapes).*",
}
_PACKAGES = ("tbe", "te")
# CANN has these as attributes of their parent, and an import statement does not find them.
_ALIASES = ("tbe.tvm.expr", "te.tvm.expr")


@functools.cache
@undisturbed()
def _load(source: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{source}")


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
            module = _load(source) if source else None
            part = _PARTS.get(self.__name__, ".*")
            names = module.__all__ if module else []
            if name == "__all__":
                return [each for each in names if re.fullmatch(part, each)]
            if name in names and re.fullmatch(part, name):
                return getattr(module, name)
        raise AttributeError(f"the stand-in for CANN lacks {self.__name__}.{name}")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.__all__]


class _Explainer:
    """The last import finder to be asked. It says why a module is missing."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        # An error that named the module would be swallowed by `from tbe import ...`, and its message with it.
        if name.partition(".")[0] in _PACKAGES:
            raise ModuleNotFoundError(f"the stand-in for CANN lacks {name}")
        if name == "topi":
            raise ModuleNotFoundError("CANN 8.1 and its stand-in lack topi; use auto_schedule from tbe.dsl", name=name)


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
    """Make `modules` the whole of `tbe` and `te`, and return what was there."""
    ours = [name for name in list(sys.modules) if name.startswith(_PACKAGES) and name.partition(".")[0] in _PACKAGES]
    previous = {name: sys.modules.pop(name) for name in ours}
    sys.modules.update(modules)
    return previous


@contextmanager
def installed() -> Iterator[None]:
    """Keep the stand-in importable until the last thread that needs it has left."""
    global _users, _displaced
    with _lock:
        if _users == 0:
            _displaced = _swap_in(_MODULES)
            sys.meta_path = [*sys.meta_path, _Explainer]  # a new list: another thread may be walking the old one
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _swap_in(_displaced)
                sys.meta_path = [finder for finder in sys.meta_path if finder is not _Explainer]
