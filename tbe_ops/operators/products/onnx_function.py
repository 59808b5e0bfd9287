"""The activations and their products in standard ONNX operators."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tbe_ops.patterns.onnx.body import Body, Names, TensorTypes


def gelu_matmul(op: Body, inputs: Names, given: TensorTypes, attributes: Mapping[str, Any]) -> list[str]:
    return _product(op, _activated(op, inputs["x"], attributes["approximate"]), inputs, given, attributes)


def gated_activation(op: Body, inputs: Names, given: TensorTypes, attributes: Mapping[str, Any]) -> list[str]:
    return [op("Mul", _activated(op, inputs["gate"], attributes["activation"]), inputs["up"])]


def gated_matmul(op: Body, inputs: Names, given: TensorTypes, attributes: Mapping[str, Any]) -> list[str]:
    (left,) = gated_activation(op, inputs, given, attributes)
    return _product(op, left, inputs, given, attributes)


def _activated(op: Body, x: str, form: str) -> str:
    """`form` is an `activation` or an `approximate`. These are the spellings that runtimes fuse."""
    if form in ("silu", "sigmoid"):
        return op("Mul", x, op("Sigmoid", x if form == "silu" else op("Mul", x, 1.702)))
    if form in ("tanh", "gelu_tanh"):
        cubic = op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715))
        gate = op("Tanh", op("Mul", cubic, (2 / np.pi) ** 0.5))
    else:
        gate = op("Erf", op("Div", x, 2**0.5))
    return op("Mul", op("Mul", x, 0.5), op("Add", gate, 1.0))


def _product(op: Body, left: str, inputs: Names, given: TensorTypes, attributes: Mapping[str, Any]) -> list[str]:
    dtype = given["w"].dtype
    w = op("Transpose", inputs["w"], perm=[1, 0]) if attributes["transpose_w"] else inputs["w"]
    y = op("MatMul", op.cast(op.cast(left, "float32", dtype), dtype, "float32"), w)
    return [op("Add", y, inputs["bias"]) if "bias" in inputs else y]
