"""The forms that Keras and tf.nn write for the norms, and what must hold of them."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tbe_ops.patterns.tensorflow.recogniser import PlannedNode, Recogniser, refuse, shape_of_x
from tbe_ops.patterns.tensorflow.shapes import Shape, Shapes, integers
from tbe_ops.patterns.tensorflow.structure import (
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
    square,
)

_X, _GAMMA, _BETA = map(operand, ("x", "gamma", "beta"))


def _mean(value: Pattern) -> Pattern:
    return node("Mean", value, anything)


_MEAN = _mean(_X)
_CENTRED = node("Sub", _X, _MEAN)
_SPREAD = _mean(either(square(_CENTRED), node("SquaredDifference", _X, _MEAN)))
# tf.nn.moments subtracts the square of the centred values' mean, which is 0 but for rounding.
_VARIANCE = either(_SPREAD, node("Maximum", node("Sub", _SPREAD, square(_mean(_CENTRED))), number(0)))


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
    shape = shape_of_x(match, result, shapes)
    axes = _normalised_axes(match, len(shape))
    if not 0 <= (epsilon := scalar(tensors["epsilon"])) < math.inf:
        raise NotFusable(f"epsilon, {tensors['epsilon'].op.name}, is not one constant of 0 or more")
    parameters = [_parameter(name, tensors[name], shape, axes) for name in ("gamma", "beta") if name in tensors]
    if "beta" in tensors and "gamma" not in tensors:
        parameters.insert(0, np.ones(parameters[0].shape, tensors["beta"].dtype.as_numpy_dtype))
    if shapes.of(result) != shape:
        raise NotFusable(f"a constant broadcasts the result to shape {result.shape}")
    return (tensors["x"], *parameters), {"axes": [axis - len(shape) for axis in axes], "epsilon": epsilon}


_MEAN_SQUARE = _mean(square(_X))
RECOGNISERS = (
    Recogniser("FusedLayerNorm", _layer_norm(), _build_norm),
    Recogniser("FusedRmsNorm", _scaled(_X, _MEAN_SQUARE), _build_norm),
)
FRAGMENTS = (
    Recogniser("FusedLayerNorm", _root("Rsqrt Sqrt", _VARIANCE), refuse("the variance does not scale x − mean")),
    Recogniser("FusedRmsNorm", _root("Rsqrt Sqrt", _MEAN_SQUARE), refuse("the mean square of x does not scale x")),
)
WITH_RESIDUAL = {"FusedLayerNorm": "FusedAddLayerNorm", "FusedRmsNorm": "FusedAddRmsNorm"}


def with_residual(norm: PlannedNode, shapes: Shapes) -> PlannedNode:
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
