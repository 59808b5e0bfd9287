"""The operators in PyTorch: functions, layers, and `patch` for whole models."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if find_spec("torch") is None:
    raise ModuleNotFoundError("tbe_ops.torch needs PyTorch: pip install torch", name="torch")

from tbe_ops.torch.functions import FUNCTIONS as _FUNCTIONS
from tbe_ops.torch.layers import AddLayerNorm, AddRMSNorm, GeluLinear, LayerNorm, RMSNorm, RotaryEmbedding
from tbe_ops.torch.patching import patch, unpatch

__all__ = ["AddLayerNorm", "AddRMSNorm", "GeluLinear", "LayerNorm", "RMSNorm", "RotaryEmbedding", "patch", "unpatch"]
__all__ += _FUNCTIONS

globals().update(_FUNCTIONS)

if TYPE_CHECKING:

    def __getattr__(function: str) -> Any: ...
