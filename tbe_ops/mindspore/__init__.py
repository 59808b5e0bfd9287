"""The operators as MindSpore functions and cells. Import this before loading a MindIR file that holds them."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if find_spec("mindspore") is None:
    raise ModuleNotFoundError("tbe_ops.mindspore needs MindSpore: pip install mindspore", name="mindspore")

from tbe_ops.core.patch_report import PatchReport
from tbe_ops.mindspore.functions import FUNCTIONS as _FUNCTIONS
from tbe_ops.mindspore.layers import AddLayerNorm, AddRMSNorm, GeluDense, LayerNorm, RMSNorm, RotaryEmbedding
from tbe_ops.mindspore.patching import patch, unpatch

__all__ = ["AddLayerNorm", "AddRMSNorm", "GeluDense", "LayerNorm", "RMSNorm", "RotaryEmbedding"]
__all__ += ["PatchReport", "patch", "unpatch"]
__all__ += _FUNCTIONS

globals().update(_FUNCTIONS)

if TYPE_CHECKING:

    def __getattr__(function: str) -> Any: ...
