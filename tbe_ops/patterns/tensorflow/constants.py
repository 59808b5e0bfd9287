"""The values of a GraphDef's constant tensors."""

import numpy as np
import tensorflow as tf

_COPIES = ("Identity", "StopGradient", "Snapshot")


def constant(tensor: tf.Tensor) -> np.ndarray | None:
    op = tensor.op
    if op.type not in (*_COPIES, "Cast", "Reshape", "ExpandDims", "Sqrt"):
        value = tf.get_static_value(tensor)
    elif (value := constant(op.inputs[0])) is not None and tensor.shape.is_fully_defined():
        value = np.reshape(np.sqrt(value) if op.type == "Sqrt" else value, tensor.shape.as_list())
    else:
        return None
    return None if value is None else np.asarray(value).astype(tensor.dtype.as_numpy_dtype, copy=False)
