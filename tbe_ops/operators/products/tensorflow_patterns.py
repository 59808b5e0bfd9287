"""The forms that Keras and tf.nn write for GELU in front of a product, and what must hold of them."""

import math
import re
from typing import Any

import tensorflow as tf

from tbe_ops.patterns.tensorflow.recogniser import Recogniser, refuse, shape_of_x
from tbe_ops.patterns.tensorflow.shapes import BATCHED_PRODUCTS, Shapes, integers
from tbe_ops.patterns.tensorflow.structure import (
    Match,
    NotAParameter,
    NotFusable,
    Pattern,
    add,
    anything,
    either,
    mul,
    node,
    number,
    operand,
    product,
    square,
)

_X, _BIAS, _W = map(operand, ("x", "bias", "w"))


def _over_root_two(value: Pattern) -> Pattern:
    return either(mul(value, number(math.sqrt(0.5))), node("RealDiv", value, number(math.sqrt(2))))


def _gelu() -> Pattern:
    negated = either(_over_root_two(node("Neg", _X)), node("Neg", _over_root_two(_X)), mul(_X, number(-math.sqrt(0.5))))
    cube = either(node("Pow", _X, number(3)), mul(square(_X), _X))
    argument = mul(number(math.sqrt(2 / math.pi)), add(_X, mul(number(0.044715), cube)))
    twice_cdf = either(
        node("Erfc", negated, name="core"),
        add(number(1), node("Erf", _over_root_two(_X), name="core")),
        add(number(1), node("Tanh", argument, name="core")),
    )
    cdf = add(number(0.5), mul(number(0.5), node("Erf", _over_root_two(_X), name="core")))
    return either(product(twice_cdf, _X, number(0.5)), mul(cdf, _X))


def _gelu_dense() -> Pattern:
    def biased(value: Pattern) -> Pattern:
        return either(node("BiasAdd", value, _BIAS, name="bias_add"), add(value, _BIAS))

    gelu = _gelu()
    direct = node(" ".join(("MatMul", "Einsum", *BATCHED_PRODUCTS)), gelu, _W, name="product")
    rows = node("Reshape", either(node("Transpose", gelu, operand("order")), gelu), anything)
    flat = node("MatMul", rows, _W, name="product")
    plain = either(direct, node("Reshape", flat, anything), flat)
    return either(biased(plain), node("Reshape", biased(flat), anything), plain)


def _is_transposed(op: tf.Operation) -> bool:
    """Whether a product takes its second operand as [N, K]."""
    if op.type == "Einsum":
        equation = op.get_attr("equation").decode()
        if parts := re.fullmatch(r"([\w.]*)(\w),(?:\2(\w)|(\w)\2)->\1(?:\3|\4)", equation):
            labels = parts[1].replace(".", "") + parts[2] + (parts[3] or parts[4])
            if len(set(labels)) == len(labels):
                return bool(parts[4])
        raise NotFusable(f"{equation} is not a product of the last axis with a matrix")
    first, second = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    if op.get_attr(first):
        raise NotFusable(f"{op.name} transposes the GELU's result")
    return op.get_attr(second)


def _build_gelu_matmul(match: Match, result: tf.Tensor, shapes: Shapes) -> tuple[tuple[Any, ...], dict[str, Any]]:
    tensors = match.tensors
    *batch, k = shape_of_x(match, result, shapes)
    w, bias = tensors["w"], tensors.get("bias")
    transposed = _is_transposed(tensors["product"].op)
    if "order" in tensors and integers(tensors["order"]) != list(range(len(batch) + 1)):
        raise NotFusable("the GELU's result is transposed before the product")
    if w.shape.rank != 2 or not w.shape.is_fully_defined() or w.shape[int(transposed)] != k:
        raise NotFusable(f"{w.op.name} has shape {w.shape}, not that of a matrix for the GELU's last axis")
    n = w.shape[int(not transposed)]
    if bias is not None and shapes.of(bias) != (n,):
        raise NotAParameter(f"the bias has shape {bias.shape}, not ({n},)")
    if "bias_add" in tensors and tensors["bias_add"].op.get_attr("data_format") != b"NHWC":
        raise NotFusable("the bias is not added along the last axis")
    # The number of elements is the same, so one size follows from the others.
    shape = shapes.of(result) or ()
    if len(shape) != len(batch) + 1 or sum(a != b for a, b in zip(shape, (*batch, n), strict=True)) > 1:
        raise NotFusable(f"the product is left in shape {result.shape}, which may not be that of the GELU's rows")
    approximate = "tanh" if tensors["core"].op.type == "Tanh" else "none"
    inputs = (tensors["x"], w) if bias is None else (tensors["x"], w, bias)
    return inputs, {"approximate": approximate, "transpose_w": transposed}


RECOGNISERS = [Recogniser("FusedGeluMatMul", _gelu_dense(), _build_gelu_matmul)]
FRAGMENTS = [
    Recogniser("FusedGeluMatMul", _gelu(), refuse("the GELU's result is not the first operand of a matrix product"))
]
