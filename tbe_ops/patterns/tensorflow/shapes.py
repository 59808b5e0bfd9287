"""Shapes that tell which unknown sizes are equal.

TensorFlow gives x and attention(x) the shape [None, None, 64], which leaves open whether their sum broadcasts.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import sympy
import tensorflow as tf

from tbe_ops.patterns.sizes import Resolver, Size, SymbolicShape, any_integer, bounded, unknown
from tbe_ops.patterns.tensorflow.constants import constant, remember
from tbe_ops.patterns.tensorflow.shape_rules import Node, contents, output_shapes

Shape = tuple[int | Size, ...]  # two sizes are equal only if they are for every input

BATCHED_PRODUCTS = ("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")

_SMALL = 16  # elements; shapes, axes and bounds have no more
_CARRIERS = (tf.float32, tf.float64)  # Keras passes sizes through them, which is exact below 2^24


class Shapes:
    """The shape of every tensor of a graph, or None where even the rank is unknown."""

    def __init__(self, operations: Sequence[tf.Operation]) -> None:
        self._shapes: dict[str, SymbolicShape] = {}
        self._elements: dict[str, SymbolicShape | None] = {}
        self._inputs = {op.name: op.outputs[0].name for op in operations if op.type == "Placeholder"}
        for op in operations:
            self._visit(Node(op, [self._shapes.get(tensor.name) for tensor in op.inputs], self._elements_of))

    def of(self, tensor: tf.Tensor) -> Shape | None:
        shape = self._shapes.get(tensor.name)
        return None if shape is None else tuple(int(size) if size.is_Integer else size for size in shape)

    def resolver(self, shapes: Mapping[str, Sequence[int]]) -> Resolver:
        """For these sizes, at these shapes of the inputs."""
        return Resolver({name: self._shapes.get(tensor) for name, tensor in self._inputs.items()}, shapes)

    def _visit(self, node: Node) -> None:
        outputs = node.op.outputs
        inferred: Sequence[Sequence[Size | None] | None] = ()
        if not all(tensor.shape.is_fully_defined() for tensor in outputs):
            with suppress(Exception):  # a node that would fail is valid in a branch that is never taken
                inferred = output_shapes(node)
        for place, tensor in enumerate(outputs):
            found, stated = inferred[place] if place < len(inferred) else None, tensor.shape
            if stated.rank is not None and (found is None or len(found) != stated.rank):
                found = [None] * stated.rank
            if found is not None:
                known = stated.as_list() if stated.rank is not None else [None] * len(found)
                self._shapes[tensor.name] = tuple(
                    sympy.Integer(number) if number is not None else unknown() if size is None else bounded(size)
                    for number, size in zip(known, found, strict=True)
                )
        if outputs and all(map(_may_hold_sizes, outputs)):
            with suppress(Exception):
                for tensor, items in zip(outputs, contents(node) or (), strict=False):
                    self._note_elements(tensor, items)

    def _note_elements(self, tensor: tf.Tensor, items: Sequence[Size]) -> None:
        limit = {tf.int64: 2**63, tf.int32: 2**31}.get(tensor.dtype, 2**24)
        if len(items) == tensor.shape.num_elements() and all(-limit <= i < limit for i in items if i.is_Integer):
            self._elements[tensor.name] = tuple(items)
            if all(item.is_Integer for item in items):
                remember(tensor, np.array(list(map(int, items)), tensor.dtype.as_numpy_dtype).reshape(tensor.shape))

    def _elements_of(self, tensor: tf.Tensor) -> SymbolicShape | None:
        """The values of a scalar or short vector of whole numbers. Those that depend on data are symbols."""
        if tensor.name not in self._elements:
            found = None
            if _may_hold_sizes(tensor):
                if (array := constant(tensor)) is not None:
                    is_whole = all(float(item).is_integer() for item in array.flat)
                    found = tuple(sympy.Integer(int(item)) for item in array.flat) if is_whole else None
                elif tensor.dtype.is_integer:
                    found = tuple(any_integer() for _ in range(tensor.shape.num_elements()))
            self._elements[tensor.name] = found
        return self._elements[tensor.name]


def _may_hold_sizes(tensor: tf.Tensor) -> bool:
    count = tensor.shape.num_elements() if tensor.shape.rank in (0, 1) else None
    return count is not None and count <= _SMALL and tensor.dtype in (tf.int32, tf.int64, *_CARRIERS)


def integers(tensor: tf.Tensor) -> list[int] | None:
    """The values of a constant integer tensor."""
    value = constant(tensor)
    return None if value is None else [int(element) for element in value.flat]
