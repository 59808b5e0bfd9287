"""The forms that Keras and tf.nn write for each operator, and what must hold for a form to be that operator."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from tbe_ops.fusion.tensorflow.patterns import (
    Match,
    NotAParameter,
    NotFusable,
    Pattern,
    add,
    anything,
    constant,
    either,
    mul,
    node,
    number,
    operand,
    product,
    scalar,
)
from tbe_ops.fusion.tensorflow.shapes import BATCHED_PRODUCTS, Shape, Shapes, integers


@dataclass(frozen=True)
class Fusion:
    """A node to be. An array among its inputs becomes a constant. `outputs` are the tensors that it takes over."""

    op_type: str
    inputs: tuple[tf.Tensor | np.ndarray, ...]
    outputs: tuple[tf.Tensor, ...]
    attributes: dict[str, Any]
    match: Match


@dataclass(frozen=True)
class Rule:
    """`pattern` names one node "core": of the matches that share it, at most one is fused or reported."""

    op_type: str
    pattern: Pattern
    build: Callable[[Match, tf.Tensor, Shapes], tuple[tuple[tf.Tensor | np.ndarray, ...], dict[str, Any]]]


_X, _GAMMA, _BETA, _BIAS, _W = map(operand, ("x", "gamma", "beta", "bias", "w"))


def _square(base: Pattern) -> Pattern:
    return either(node("Square", base), node("Pow", base, number(2)), mul(base, base))


def _over_root_two(value: Pattern) -> Pattern:
    return either(mul(value, number(math.sqrt(0.5))), node("RealDiv", value, number(math.sqrt(2))))


def _gelu() -> Pattern:
    negated = either(_over_root_two(node("Neg", _X)), node("Neg", _over_root_two(_X)), mul(_X, number(-math.sqrt(0.5))))
    cube = either(node("Pow", _X, number(3)), mul(_square(_X), _X))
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


def _mean(value: Pattern) -> Pattern:
    return node("Mean", value, anything)


_MEAN = _mean(_X)
_CENTRED = node("Sub", _X, _MEAN)
_SPREAD = _mean(either(_square(_CENTRED), node("SquaredDifference", _X, _MEAN)))
# tf.nn.moments subtracts the square of the centred values' mean, which is 0 but for rounding.
_VARIANCE = either(_SPREAD, node("Maximum", node("Sub", _SPREAD, _square(_mean(_CENTRED))), number(0)))


def _root(types: str, statistic: Pattern) -> Pattern:
    return node(types, add(statistic, operand("epsilon")), name="core")


def _inverse_root(statistic: Pattern) -> Pattern:
    root = _root("Sqrt", statistic)
    return either(_root("Rsqrt", statistic), node("Reciprocal", root), node("RealDiv", number(1), root))


def _scaled(value: Pattern, statistic: Pattern) -> Pattern:
    inverse, quotient = _inverse_root(statistic), node("RealDiv", value, _root("Sqrt", statistic))
    return either(product(inverse, value, _GAMMA), mul(quotient, _GAMMA), mul(inverse, value), quotient)


def _layer_norm() -> Pattern:
    scaled, inverse = _scaled(_CENTRED, _VARIANCE), _inverse_root(_VARIANCE)
    # tf.nn.batch_normalization: x · scale + (beta − mean · scale)
    folded = (
        add(mul(scale, _X), either(node("Sub", _BETA, mul(_MEAN, scale)), mul(node("Neg", _MEAN), scale)))
        for scale in (mul(inverse, _GAMMA), inverse)
    )
    return either(*folded, add(scaled, _BETA), scaled)


def _shape_of_x(match: Match, result: tf.Tensor, shapes: Shapes) -> Shape:
    x = match.tensors["x"]
    if x.dtype != result.dtype:
        raise NotFusable(f"its input is {x.dtype.name} and its result {result.dtype.name}")
    if not (shape := shapes.of(x)):
        raise NotFusable(f"the rank of {x.op.name} is unknown or 0; freeze the graph with an input signature")
    return shape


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
    *batch, k = _shape_of_x(match, result, shapes)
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
    return inputs, {"approximate": approximate, "transpose_w": transposed, "out_dtype": "same"}


def _normalised_axes(match: Match, rank: int) -> list[int]:
    found = set()
    for mean in (op for op in match.inner if op.type == "Mean"):
        if not (axes := integers(mean.inputs[1])):
            raise NotFusable(f"the axes of {mean.name} are empty or not constant")
        if not mean.get_attr("keep_dims"):
            raise NotFusable(f"{mean.name} drops the axes that it reduces")
        found.add(tuple(sorted({axis % rank for axis in axes})))
    if len(found) > 1:
        raise NotFusable(f"its means are over different axes: {' and '.join(str(list(a)) for a in sorted(found))}")
    return list(found.pop())


def _parameter(name: str, tensor: tf.Tensor, shape: Shape, axes: list[int]) -> tf.Tensor | np.ndarray:
    """gamma or beta in the shape of the normalised axes."""
    spread = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    given = tensor.shape.as_list() if tensor.shape.is_fully_defined() else None
    padded = [] if given is None else [1] * (len(shape) - len(given)) + given
    if padded != spread:
        raise NotAParameter(f"{name} has shape {tensor.shape}, which does not span exactly the normalised axes {axes}")
    wanted = [padded[axis] for axis in axes]
    if given == wanted:
        return tensor
    if (value := constant(tensor)) is None:
        raise NotFusable(f"{name} has shape {tensor.shape} and is no constant that could be reshaped")
    return value.reshape(wanted)


def _build_norm(match: Match, result: tf.Tensor, shapes: Shapes) -> tuple[tuple[Any, ...], dict[str, Any]]:
    tensors = match.tensors
    shape = _shape_of_x(match, result, shapes)
    axes = _normalised_axes(match, len(shape))
    if not 0 <= (epsilon := scalar(tensors["epsilon"])) < math.inf:
        raise NotFusable(f"epsilon, {tensors['epsilon'].op.name}, is not one constant of 0 or more")
    parameters = [_parameter(name, tensors[name], shape, axes) for name in ("gamma", "beta") if name in tensors]
    if "beta" in tensors and "gamma" not in tensors:
        parameters.insert(0, np.ones(parameters[0].shape, tensors["beta"].dtype.as_numpy_dtype))
    if shapes.of(result) != shape:
        raise NotFusable(f"a constant broadcasts the result to shape {result.shape}")
    return (tensors["x"], *parameters), {"axes": [axis - len(shape) for axis in axes], "epsilon": epsilon}


def _refuse(reason: str) -> Callable[..., Any]:
    def build(*_: Any) -> Any:
        raise NotFusable(reason)

    return build


_MEAN_SQUARE = _mean(_square(_X))
RULES = (
    Rule("FusedGeluMatMul", _gelu_dense(), _build_gelu_matmul),
    Rule("FusedLayerNorm", _layer_norm(), _build_norm),
    Rule("FusedRmsNorm", _scaled(_X, _MEAN_SQUARE), _build_norm),
)
# Parts of the operators, to report where no rule has matched at all.
FRAGMENTS = (
    Rule("FusedGeluMatMul", _gelu(), _refuse("the GELU's result is not the first operand of a matrix product")),
    Rule("FusedLayerNorm", _root("Rsqrt Sqrt", _VARIANCE), _refuse("the variance does not scale x − mean")),
    Rule("FusedRmsNorm", _root("Rsqrt Sqrt", _MEAN_SQUARE), _refuse("the mean square of x does not scale x")),
)
WITH_RESIDUAL = {"FusedLayerNorm": "FusedAddLayerNorm", "FusedRmsNorm": "FusedAddRmsNorm"}


def with_residual(norm: Fusion, shapes: Shapes) -> Fusion:
    """The norm together with the sum that is its input."""
    total, parameters = norm.match.tensors["x"], norm.inputs[1:]
    x, residual = total.op.inputs
    if shapes.of(x) != shapes.of(residual):
        raise NotFusable(f"the sum of shapes {x.shape} and {residual.shape} may broadcast; only the norm is fused")
    # Otherwise the new node could come to wait for its own sum.
    waits = any(op.control_inputs for op in (*norm.match.inner, *norm.match.copies, total.op))
    if waits or any(tf.is_tensor(parameter) and constant(parameter) is None for parameter in parameters):
        raise NotFusable("the norm waits for other nodes than the sum; only the norm is fused")
    op_type = WITH_RESIDUAL[norm.op_type]
    return replace(norm, op_type=op_type, inputs=(x, residual, *parameters), outputs=(*norm.outputs, total))
