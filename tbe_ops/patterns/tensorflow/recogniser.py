"""A pattern with what must hold for it to be an operator, and the node that then replaces it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tbe_ops.core.declarations import UNKNOWN
from tbe_ops.patterns import TensorType
from tbe_ops.patterns.tensorflow.shapes import Shape, Shapes
from tbe_ops.patterns.tensorflow.structure import (
    Match,
    NotFusable,
    Pattern,
)


@dataclass(frozen=True)
class PlannedNode:
    """A node to be. An array among its inputs becomes a constant. `outputs` are the tensors that it takes over."""

    op_type: str
    inputs: tuple[tf.Tensor | np.ndarray, ...]
    outputs: tuple[tf.Tensor, ...]
    attributes: dict[str, Any]
    match: Match

    def operands(self) -> list[TensorType]:
        return [
            TensorType(tf.as_dtype(value.dtype).name, [UNKNOWN if size is None else size for size in value.shape])
            for value in self.inputs
        ]


@dataclass(frozen=True)
class Recogniser:
    """`pattern` names one node "core": of the matches that share it, at most one is fused or reported."""

    op_type: str
    pattern: Pattern
    build: Callable[[Match, tf.Tensor, Shapes], tuple[tuple[tf.Tensor | np.ndarray, ...], dict[str, Any]]]


def shape_of_x(match: Match, result: tf.Tensor, shapes: Shapes) -> Shape:
    x = match.tensors["x"]
    if x.dtype != result.dtype:
        raise NotFusable(f"its input is {x.dtype.name} and its result {result.dtype.name}")
    if not (shape := shapes.of(x)):
        raise NotFusable(f"the rank of {x.op.name} is unknown or 0; freeze the graph with an input signature")
    return shape


def refuse(reason: str) -> Callable[..., Any]:
    def build(*_: Any) -> Any:
        raise NotFusable(reason)

    return build
