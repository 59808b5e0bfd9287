"""A small language for the structure of a subgraph. Values and shapes are judged afterwards, so as to give reasons."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import tensorflow as tf

_COPIES = ("Identity", "StopGradient", "Snapshot")
_COMMUTATIVE = {"Add", "AddV2", "AddN", "Mul", "Maximum", "SquaredDifference"}
_HALVES = (tf.float16, tf.bfloat16)
_WRITTEN_TO_FIVE_DIGITS = 2e-5  # as in 1.4142


class NotFusable(Exception):
    """The structure matches, but the rewrite would be wrong. The message says why."""


class NotAParameter(NotFusable):
    """What stands in the place of a bias, gamma or beta is something else. The form may match without it."""


@dataclass(frozen=True)
class Match:
    """`inner` is what a fused node would replace. `copies` lead from its operands to it, and others may read them."""

    dtype: tf.DType
    tensors: Mapping[str, tf.Tensor] = field(default_factory=dict)
    inner: tuple[tf.Operation, ...] = ()
    copies: tuple[tf.Operation, ...] = ()
    numbers: tuple[tuple[tf.Tensor, float], ...] = ()

    def check_numbers(self) -> None:
        for tensor, expected in self.numbers:
            found = scalar(tensor)
            rounded = float(self.dtype.as_numpy_dtype(expected))
            tolerance = 0 if rounded == expected else _WRITTEN_TO_FIVE_DIGITS
            if found != rounded and not math.isclose(found, expected, rel_tol=tolerance):
                raise NotFusable(f"the constant {tensor.op.name} is {found:.7g}, not {expected:.7g}")


Pattern = Callable[[tf.Tensor, Match], Iterator[Match]]


def constant(tensor: tf.Tensor) -> np.ndarray | None:
    op = tensor.op
    if op.type not in (*_COPIES, "Cast", "Reshape", "ExpandDims", "Sqrt"):
        value = tf.get_static_value(tensor)
    elif (value := constant(op.inputs[0])) is not None and tensor.shape.is_fully_defined():
        value = np.reshape(np.sqrt(value) if op.type == "Sqrt" else value, tensor.shape.as_list())
    else:
        return None
    return None if value is None else np.asarray(value).astype(tensor.dtype.as_numpy_dtype, copy=False)


def scalar(tensor: tf.Tensor) -> float:
    """The value of a constant with one element; NaN for any other tensor."""
    value = constant(tensor) if tensor.shape.num_elements() == 1 else None
    return math.nan if value is None else float(value.item())


def is_copy(op: tf.Operation) -> bool:
    return op.type in _COPIES or (op.type == "Cast" and op.inputs[0].dtype == op.outputs[0].dtype)


def _casts(op: tf.Operation, source: tf.DType, result: tf.DType) -> bool:
    return op.type == "Cast" and (op.inputs[0].dtype, op.outputs[0].dtype) == (source, result)


def operand(name: str) -> Pattern:
    """Any tensor, the same wherever the name occurs. It is taken from before any copy, or widening to float32."""

    def match(tensor: tf.Tensor, so_far: Match) -> Iterator[Match]:
        copies = so_far.copies
        while is_copy(tensor.op) or (so_far.dtype in _HALVES and _casts(tensor.op, so_far.dtype, tf.float32)):
            copies, tensor = (*copies, tensor.op), tensor.op.inputs[0]
        if so_far.tensors.get(name, tensor) is tensor:
            yield replace(so_far, tensors={**so_far.tensors, name: tensor}, copies=copies)

    return match


def number(expected: float) -> Pattern:
    """Any scalar constant. `Match.check_numbers` compares it."""

    def match(tensor: tf.Tensor, so_far: Match) -> Iterator[Match]:
        if not math.isnan(scalar(tensor)):
            yield replace(so_far, numbers=(*so_far.numbers, (tensor, expected)))

    return match


def anything(tensor: tf.Tensor, so_far: Match) -> Iterator[Match]:
    yield so_far


def node(types: str, *inputs: Pattern, name: str | None = None) -> Pattern:
    """A node of one of `types`, behind any copies, and casts between a half-precision result's dtype and float32."""
    allowed = types.split()

    def match(tensor: tf.Tensor, so_far: Match) -> Iterator[Match]:
        op, dtype = tensor.op, so_far.dtype
        passed = [op]
        while is_copy(op) or (dtype in _HALVES and (_casts(op, dtype, tf.float32) or _casts(op, tf.float32, dtype))):
            passed.append(op := op.inputs[0].op)
        if op.type not in allowed or len(op.inputs) != len(inputs):
            return
        tensors = {**so_far.tensors, name: op.outputs[0]} if name else so_far.tensors
        found = replace(so_far, tensors=tensors, inner=(*so_far.inner, *passed))
        given = list(op.inputs)
        for order in (given, given[::-1]) if op.type in _COMMUTATIVE else (given,):
            yield from _match_all(list(zip(inputs, order, strict=True)), found)

    return match


def _match_all(pairs: list[tuple[Pattern, tf.Tensor]], so_far: Match) -> Iterator[Match]:
    if not pairs:
        yield so_far
        return
    pattern, tensor = pairs[0]
    for found in pattern(tensor, so_far):
        yield from _match_all(pairs[1:], found)


def either(*patterns: Pattern) -> Pattern:
    return lambda tensor, so_far: itertools.chain.from_iterable(pattern(tensor, so_far) for pattern in patterns)


def add(a: Pattern, b: Pattern) -> Pattern:
    return node("AddV2 Add AddN", a, b)


def mul(a: Pattern, b: Pattern) -> Pattern:
    return node("Mul", a, b)


def product(a: Pattern, b: Pattern, c: Pattern) -> Pattern:
    """a · b · c in any grouping."""
    return either(mul(mul(a, b), c), mul(mul(a, c), b), mul(mul(b, c), a))


def square(base: Pattern) -> Pattern:
    return either(node("Square", base), node("Pow", base, number(2)), mul(base, base))
