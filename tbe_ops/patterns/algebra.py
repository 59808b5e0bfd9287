"""Tensors as polynomials of other tensors.

A pattern names the tensors that it knows, and writes its formula with +, −, * and /. Sums and products then match in
any order and grouping, x / c matches x · (1 / c), and casts do not matter. The search judges the casts afterwards.
"""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass

from tbe_ops.patterns.graph import REACH, Step, Tensor, downstream, is_lossless, source

Monomial = frozenset[tuple[Hashable, int]]  # symbols with their powers

_FLOAT32_ROUNDING = 1e-6
_MOST_TERMS = 12


@dataclass(frozen=True)
class Polynomial:
    terms: Mapping[Monomial, float]
    symbols: frozenset[Hashable] = frozenset()  # also those that cancelled out, since they may still broadcast

    @property
    def constant(self) -> float:
        return self.terms.get(frozenset(), 0.0)

    @property
    def unknowns(self) -> list[Tensor]:
        """The tensors in it that the pattern has not named."""
        return sorted((each for each in self.symbols if isinstance(each, Tensor)), key=lambda each: each.place)

    def __add__(self, other: "Polynomial | float") -> "Polynomial":
        other = _polynomial(other)
        return _collect([*self.terms.items(), *other.terms.items()], self.symbols | other.symbols)

    def __mul__(self, other: "Polynomial | float") -> "Polynomial":
        other = _polynomial(other)
        pairs = itertools.product(self.terms.items(), other.terms.items())
        return _collect([(_merged(m, n), a * b) for (m, a), (n, b) in pairs], self.symbols | other.symbols)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Polynomial":
        return self * -1

    def __sub__(self, other: "Polynomial | float") -> "Polynomial":
        return self + -other

    def __truediv__(self, other: "Polynomial | float") -> "Polynomial":
        return self * _polynomial(other) ** -1

    def __pow__(self, exponent: float) -> "Polynomial":
        if exponent in (1, 2, 3):
            return math.prod([self] * int(exponent), start=_polynomial(1))
        if exponent != -1 or len(self.terms) != 1:
            raise ArithmeticError("not a polynomial")
        ((monomial, factor),) = self.terms.items()
        return Polynomial({frozenset((each, -power) for each, power in monomial): 1 / factor}, self.symbols)

    def equals(self, other: "Polynomial", tolerance: float = _FLOAT32_ROUNDING) -> bool:
        """`tolerance` is relative, for each coefficient."""
        return (
            self.terms.keys() == other.terms.keys()
            and set(self.unknowns) == set(other.unknowns)
            and all(math.isclose(self.terms[each], other.terms[each], rel_tol=tolerance) for each in self.terms)
        )

    def solve(
        self, formula: Callable[..., "Polynomial"], count: int, tolerance: float = _FLOAT32_ROUNDING
    ) -> tuple[Tensor, ...] | None:
        """The `count` tensors for which the formula gives this polynomial."""
        if len(unknowns := self.unknowns) > count:
            return None
        choices = itertools.product(unknowns, repeat=count)
        return next((each for each in choices if self.equals(formula(*map(symbol, each)), tolerance)), None)


def symbol(name: Hashable) -> Polynomial:
    return Polynomial({frozenset({(name, 1)}): 1.0}, frozenset({name}))


def _polynomial(value: Polynomial | float) -> Polynomial:
    return value if isinstance(value, Polynomial) else _collect([(frozenset(), value)], frozenset())


def _merged(first: Monomial, second: Monomial) -> Monomial:
    powers = defaultdict(int, first)
    for each, power in second:
        powers[each] += power
    return frozenset(item for item in powers.items() if item[1])


def _collect(terms: list[tuple[Monomial, float]], symbols: frozenset[Hashable]) -> Polynomial:
    sums: dict[Monomial, float] = defaultdict(float)
    for monomial, factor in terms:
        sums[monomial] += factor
    return Polynomial({monomial: factor for monomial, factor in sums.items() if factor}, symbols)


Rule = Callable[..., Polynomial]  # of a step's inputs, and its attributes by name. It may raise ArithmeticError.

ARITHMETIC: dict[str, Rule] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "cast": lambda x: x,
    "power": lambda x, exponent: x**exponent,
}


class Algebra:
    """Writes tensors in terms of the `known` ones. What does not follow from those by arithmetic is an unknown."""

    def __init__(self, known: Mapping[Tensor, Polynomial], **rules: Rule) -> None:
        self._found = dict(known)
        self._rules = ARITHMETIC | rules
        self._first = min(tensor.place for tensor in known)

    def of(self, tensor: Tensor, reach: int = 2 * REACH) -> Polynomial:
        if tensor not in self._found:
            step = tensor.made_by(*self._rules)
            if tensor.number is not None:
                self._found[tensor] = _polynomial(tensor.number)
            elif step and reach and tensor.place > self._first and (value := self._apply(step, reach - 1)):
                self._found[tensor] = value
            else:
                self._found[tensor] = symbol(source(tensor))
        return self._found[tensor]

    def onward(self, tensor: Tensor) -> Iterator[tuple[Tensor, Polynomial]]:
        """The tensor and what arithmetic makes of it, last first. A mere copy is no end for a pattern."""
        ends = [each for each in (tensor, *downstream(tensor, ARITHMETIC)) if not is_lossless(each.step)]
        return reversed([(each, self.of(each)) for each in sorted(ends, key=lambda each: each.place)])

    def _apply(self, step: Step, reach: int) -> Polynomial | None:
        operands = [self.of(operand, reach) for operand in step.inputs]
        if all(isinstance(each, Tensor) for operand in operands for each in operand.symbols):
            return None
        try:
            value = self._rules[step.kind](*operands, **step.attributes)
        except ArithmeticError:
            return None
        return value if len(value.terms) <= _MOST_TERMS else None
