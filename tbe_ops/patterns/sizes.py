"""Arithmetic on sizes that are not known yet, for any graph format. Equal expressions are equal for every input.

No expression may grow with the depth of a model. So whatever is not a short sum or product gets a symbol, which
remembers its formula, and the same formula always gets the same symbol. A tensor is taken to be non-empty.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import sympy

from tbe_ops.core.declarations import UNKNOWN

Size: TypeAlias = Any  # a SymPy expression
SymbolicShape = tuple[Size, ...]

ONE = sympy.Integer(1)

_MOST_TERMS = 24  # in an expression's tree
_MOST_PARTS = 8  # sizes that a symbol remembers to be the broadcast of
_HIGHEST_POWER = 8
_INT64 = 2**63

_remembered = functools.lru_cache(1 << 16)  # forgetting costs a proof, and never makes one wrong


class _Derived(sympy.Dummy):
    """Stands for `formula(*operands)`."""

    formula: Callable[..., Size]
    operands: tuple[Size, ...]
    parts: frozenset[Size] = frozenset()  # it is exactly their broadcast
    above: frozenset[Size] = frozenset()  # none of these is smaller
    below: frozenset[Size] = frozenset()  # none of these is larger


def _derive(formula: Callable[..., Size], operands: Iterable[Size], **signs: bool | None) -> _Derived:
    symbol = _Derived(integer=True, **{sign: True for sign, holds in signs.items() if holds})
    symbol.formula, symbol.operands = formula, tuple(operands)
    return symbol


def unknown() -> Size:
    return sympy.Dummy(integer=True, positive=True)


def any_integer() -> Size:
    return sympy.Dummy(integer=True)


def named(name: str) -> Size:
    return sympy.Symbol(name, integer=True, positive=True)


def bounded(size: Size) -> Size:
    """Call it on the result of any plain arithmetic."""
    if size.is_Integer:
        return size if -_INT64 <= size.p < _INT64 else any_integer()
    return size if size.is_Symbol else _shortened(size)


@_remembered
def _shortened(size: Size) -> Size:
    terms = list(itertools.islice(sympy.preorder_traversal(size), _MOST_TERMS + 1))
    if any(term.is_Rational and max(abs(term.p), term.q) >= _INT64 for term in terms):
        return any_integer()
    if len(terms) > _MOST_TERMS or any(term.is_Pow and abs(term.exp) > _HIGHEST_POWER for term in terms):
        return _derive(bounded, [size], positive=size.is_positive, nonnegative=size.is_nonnegative)
    return size


@_remembered
def positive(size: Size) -> Size:
    """For the size of an axis, whose formula alone does not show its sign."""
    return size if size.is_positive or size.is_Integer else _derive(positive, [size], positive=True)


@_remembered
def quotient(total: Size, divisor: Size) -> Size:
    """Of a division that must leave nothing over, as in a reshape to -1."""
    if divisor == 0:
        return unknown()
    result = sympy.factor_terms(total) / sympy.factor_terms(divisor)
    return unknown() if result.is_Rational and not result.is_Integer else bounded(result)


@_remembered
def floor_quotient(size: Size, divisor: Size) -> Size:
    if not divisor.is_positive:
        return any_integer()
    if size.is_Integer and divisor.is_Integer:
        return size // divisor
    if (result := quotient(size, divisor)).is_integer and result * divisor == size:
        return result
    return _derive(floor_quotient, [size, divisor], nonnegative=size.is_nonnegative)


@_remembered
def _is_at_most(a: Size, b: Size) -> bool:
    if a == b or b in getattr(a, "above", ()) or a in getattr(b, "below", ()):
        return True
    return not (a.is_Symbol and b.is_Symbol) and bool((b - a).is_nonnegative)


@_remembered
def smaller(a: Size, b: Size) -> Size:
    if _is_at_most(a, b) or _is_at_most(b, a):
        return a if _is_at_most(a, b) else b
    both = {"positive": a.is_positive and b.is_positive, "nonnegative": a.is_nonnegative and b.is_nonnegative}
    result = _derive(smaller, [a, b], **both)
    result.above = frozenset({a, b})
    return result


@_remembered
def larger(a: Size, b: Size) -> Size:
    if _is_at_most(a, b) or _is_at_most(b, a):
        return b if _is_at_most(a, b) else a
    either = {"positive": a.is_positive or b.is_positive, "nonnegative": a.is_nonnegative or b.is_nonnegative}
    result = _derive(larger, [a, b], **either)
    result.below = frozenset({a, b})
    return result


def equal(a: Size, b: Size) -> Size:
    """1, 0 or unknown. A size is not taken to be above 0 here, since a model may test for an empty cache."""
    if (a - b).is_Integer:
        return sympy.Integer(a == b)
    are_apart = any(x.is_Integer and x < 0 and y.is_Symbol and y.is_nonnegative for x, y in ((a, b), (b, a)))
    are_apart |= any(x == -1 and y.is_positive for x, y in ((a, b), (b, a)))
    return sympy.Integer(0) if are_apart else any_integer()


def agreed(a: Size, b: Size) -> Size:
    """For two sizes that a node refuses unless they are equal: the one that depends on less."""
    return b if b.is_Integer or (not a.is_Integer and _is_at_most(b, a)) else a


def broadcast(*sizes: Size) -> Size:
    distinct = frozenset(size for size in sizes if size != 1)
    if known := [size for size in distinct if size.is_Integer]:
        return known[0]
    return _broadcast(distinct) if len(distinct) > 1 else next(iter(distinct), ONE)


@_remembered
def _broadcast(sizes: frozenset[Size]) -> Size:
    found = {part for size in sizes for part in getattr(size, "parts", None) or [size]}
    parts = frozenset(part for part in found if not any(_is_at_most(part, other) for other in found - {part}))
    if len(parts) == 1:
        return next(iter(parts))
    if len(parts) <= _MOST_PARTS:
        return _broadcast_of_parts(parts)
    result = _derive(broadcast, sizes, positive=True)
    result.below = parts
    return result


@_remembered
def _broadcast_of_parts(parts: frozenset[Size]) -> Size:
    result = _derive(broadcast, parts, positive=True)
    result.parts = result.below = parts
    return result


def broadcast_shapes(*shapes: Sequence[Size]) -> SymbolicShape:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=ONE)
    return tuple(broadcast(*column) for column in columns)[::-1]


def reshaped(before: Sequence[Size], wanted: Sequence[Size]) -> SymbolicShape:
    """With the one size that is -1 worked out."""
    if -1 not in wanted:
        return tuple(wanted)
    rest = quotient(sympy.Mul(*before), sympy.Mul(*(size for size in wanted if size != -1)))
    return tuple(rest if size == -1 else size for size in wanted)


def joined(shapes: Sequence[Sequence[Size]], axis: int) -> SymbolicShape:
    """Of a concatenation. Its other sizes agree, so any will do: the last, as new tokens come after a cache."""
    result = [next((size for size in column if size.is_Integer), column[-1]) for column in zip(*shapes, strict=True)]
    result[axis] = bounded(sympy.Add(*(shape[axis] for shape in shapes)))
    return tuple(result)


def clamped(bound: Size, size: Size) -> Size | None:
    """Where a forward slice's bound lies in an axis."""
    if bound.is_Integer and abs(bound) >= 2**31 - 1:  # exporters write this, or more, for "to the end"
        return size if bound > 0 else sympy.Integer(0)
    if bound.is_nonnegative:
        return smaller(bound, size)
    return larger(bounded(size + bound), sympy.Integer(0)) if bound.is_negative else None


def steps(start: Size | None, end: Size | None, step: Size) -> Size | None:
    """The length of a range."""
    if start is None or end is None or not (step.is_Integer and step > 0):
        return None
    return floor_quotient(larger(bounded(end - start), sympy.Integer(0)) + (step - 1), step)


def windows(size: Size, window: int, stride: int, padding: int | None) -> Size:
    """How often a convolution's window fits. A padding of None is "SAME"."""
    margin = -1 if padding is None else padding - window
    return positive(bounded(floor_quotient(size + margin, sympy.Integer(stride)) + 1))


class Resolver:
    """What sizes come to at one set of input shapes. Sizes of one name in other inputs follow those given."""

    def __init__(self, inputs: Mapping[str, Sequence[Size] | None], given: Mapping[str, Sequence[int]]) -> None:
        self._values: dict[Size, int | None] = {}
        for name, shape in inputs.items():
            for symbol, size in zip(shape or (), given.get(name, ()), strict=False):
                if not symbol.is_Integer:
                    self._values[symbol] = max(size, self._values.get(symbol) or UNKNOWN)

    def shape(self, shape: Sequence[Size | int]) -> tuple[int, ...]:
        """With -1 for what stays open, or depends on more than the inputs' shapes."""
        return tuple(UNKNOWN if size is None or size < 0 else size for size in map(self.size, shape))

    def size(self, size: Size | int) -> int | None:
        """-1 if it follows from sizes that stay open, None if from more than the inputs' shapes."""
        size = sympy.sympify(size)
        pending = list(size.free_symbols)
        while pending:  # not recursive, as formulas nest as deep as the model
            symbol = pending.pop()
            if symbol not in self._values and isinstance(symbol, _Derived):
                needed = {each for operand in symbol.operands for each in operand.free_symbols}
                if missing := [each for each in needed if isinstance(each, _Derived) and each not in self._values]:
                    pending += [symbol, *missing]
                else:
                    self._values[symbol] = self._apply(symbol.formula, symbol.operands)
        return self._apply(bounded, [size])

    def _apply(self, formula: Callable[..., Size], operands: Sequence[Size]) -> int | None:
        values = {symbol: self._values.get(symbol) for operand in operands for symbol in operand.free_symbols}
        if None in values.values() or UNKNOWN in values.values():
            return None if None in values.values() else UNKNOWN
        numbers = [operand.xreplace({key: sympy.Integer(n) for key, n in values.items()}) for operand in operands]
        result = formula(*numbers) if all(number.is_Integer for number in numbers) else None
        return int(result) if result is not None and result.is_Integer and result >= 0 else None
