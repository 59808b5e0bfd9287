"""The operators as TensorFlow graph nodes, and Keras layers made of them.

Importing this registers the nodes, so import it before loading a model that has them.
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if find_spec("tensorflow") is None:
    raise ModuleNotFoundError("tbe_ops.tensorflow needs TensorFlow: pip install tensorflow", name="tensorflow")

from tbe_ops.tensorflow import gradients, library, weight_files
from tbe_ops.tensorflow.functions import FUNCTIONS as _FUNCTIONS
from tbe_ops.tensorflow.layers import AddLayerNorm, AddRMSNorm, GeluDense, LayerNorm, RMSNorm, RotaryEmbedding
from tbe_ops.tensorflow.patching import patch, unpatch

__all__ = ["AddLayerNorm", "AddRMSNorm", "GeluDense", "LayerNorm", "RMSNorm", "RotaryEmbedding", "patch", "unpatch"]
__all__ += _FUNCTIONS

globals().update(_FUNCTIONS)

library.load()
gradients.register()
weight_files.register()

if TYPE_CHECKING:

    def __getattr__(function: str) -> Any: ...
