"""Every operator's function on TensorFlow's tensors. Each makes one node."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tbe_ops.core import signatures
from tbe_ops.core.declarations import Declaration, declarations
from tbe_ops.tensorflow.nodes import call


def _function(declaration: Declaration) -> Callable[..., Any]:
    source = signatures.header(declaration, "Tensor")
    source += f"    return _call({declaration.name!r}, {', '.join(signatures.arguments(declaration))})\n"
    function = signatures.define(declaration.name, source, __name__, {"Tensor": tf.Tensor, "_call": call})
    return tf.autograph.experimental.do_not_convert(function)  # it has no control flow on tensors


FUNCTIONS = {name: _function(declaration) for name, declaration in declarations().items()}
globals().update(FUNCTIONS)

if TYPE_CHECKING:

    def __getattr__(function: str) -> Any: ...
