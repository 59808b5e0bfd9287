"""GELU+MatMul in standard ONNX operators."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tbe_ops.patterns.onnx.body import Body, Names, TensorTypes


def gelu_matmul(op: Body, inputs: Names, given: TensorTypes, attributes: Mapping[str, Any]) -> list[str]:
    x, dtype = inputs["x"], given["x"].dtype
    if attributes["approximate"] == "tanh":
        cubic = op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715))
        gate = op("Tanh", op("Mul", cubic, (2 / np.pi) ** 0.5))
    else:
        gate = op("Erf", op("Div", x, 2**0.5))
    gelu = op("Mul", op("Mul", x, 0.5), op("Add", gate, 1.0))
    w = op("Transpose", inputs["w"], perm=[1, 0]) if attributes["transpose_w"] else inputs["w"]
    y = op("MatMul", op.cast(op.cast(gelu, "float32", dtype), dtype, "float32"), w)
    return [op("Add", y, inputs["bias"]) if "bias" in inputs else y]
