"""Fused transformer operators for Huawei Ascend NPUs, runnable on any CPU."""

from typing import TYPE_CHECKING, Any

from tbe_ops._version import __version__
from tbe_ops.backends.usage import stats
from tbe_ops.core.errors import ArgumentError, ToolchainError
from tbe_ops.core.formats import Tensor, to_format, to_nd
from tbe_ops.emulator import emulate
from tbe_ops.operators.fused_add_layer_norm import add_layer_norm
from tbe_ops.operators.fused_add_rms_norm import add_rms_norm
from tbe_ops.operators.fused_layer_norm import layer_norm
from tbe_ops.operators.fused_rms_norm import rms_norm
from tbe_ops.operators.gelu_matmul.binding import gelu_matmul
from tbe_ops.operators.rope.binding import rope, rope_tables

if TYPE_CHECKING:
    from tbe_ops.fusion import fuse

__all__ = [
    "ArgumentError",
    "Tensor",
    "ToolchainError",
    "__version__",
    "add_layer_norm",
    "add_rms_norm",
    "emulate",
    "fuse",
    "gelu_matmul",
    "layer_norm",
    "rms_norm",
    "rope",
    "rope_tables",
    "stats",
    "to_format",
    "to_nd",
]


def __getattr__(name: str) -> Any:
    if name != "fuse":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tbe_ops.fusion import fuse

    return fuse
