"""Fused transformer operators for Huawei Ascend NPUs, runnable on any CPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tbe_ops import _moved
from tbe_ops._version import __version__
from tbe_ops.backends.sim.emulation import emulate
from tbe_ops.backends.usage import stats
from tbe_ops.core.errors import ArgumentError, ToolchainError
from tbe_ops.core.formats import Tensor, to_format, to_nd
from tbe_ops.operators import functions as _functions
from tbe_ops.operators.functions import *  # noqa: F403
from tbe_ops.operators.products.packing import pack_weight
from tbe_ops.operators.rope.tables import rope_tables

if TYPE_CHECKING:
    from tbe_ops.fusion import fuse

_moved.install()

__all__ = ["ArgumentError", "Tensor", "ToolchainError", "__version__"]
__all__ += ["emulate", "fuse", "pack_weight", "rope_tables", "stats", "to_format", "to_nd"]
__all__ += _functions.__all__


def __getattr__(name: str) -> Any:
    if name == "fuse":
        return import_module("tbe_ops.fusion").fuse
    if name in _moved.MOVED:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
