"""An integer in each of the 16 lanes, kept in a form that shows whether a load is contiguous."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from tbe_ops.backends.cpu.codegen.builder import LANES, Expr, div, floor_divmod, int64, splat
from tbe_ops.emulator.apache_tvm import structural_hash, tirx

_ZEROS = (0,) * LANES


@dataclass(frozen=True, eq=False)
class Index:
    """Lane i holds `base + offsets[i]`. `base` is known only at run time, and is a multiple of `multiple`."""

    base: Expr | None
    offsets: tuple[int, ...] = _ZEROS
    multiple: int = 1

    @staticmethod
    def of(value: Expr, multiple: int = 1) -> "Index":
        """The same value in every lane."""
        return Index(None, (value,) * LANES) if isinstance(value, int) else Index(value, _ZEROS, multiple)

    @staticmethod
    def ramp(start: Expr) -> "Index":
        """Consecutive values from `start`, a multiple of 16."""
        return Index.of(start, LANES) + Index(None, tuple(range(LANES)))

    @property
    def key(self) -> object:
        """Equal for indices that were derived in the same way."""
        return None if self.base is None else structural_hash(self.base), self.offsets

    @property
    def is_uniform(self) -> bool:
        return len(set(self.offsets)) == 1

    @property
    def is_ramp(self) -> bool:
        return self.offsets == tuple(range(self.offsets[0], self.offsets[0] + LANES))

    @property
    def first(self) -> Expr:
        return self.offsets[0] if self.base is None else self.base + self.offsets[0]

    @property
    def scalar(self) -> Expr:
        if not self.is_uniform:
            raise NotImplementedError("this index arithmetic needs the same value in every lane")
        return self.first

    def as_vector(self) -> Expr:
        offsets = tirx.Shuffle([int64(offset) for offset in self.offsets], list(range(LANES)))
        return offsets if self.base is None else splat(self.base) + offsets

    def map(self, function: Callable[[int, int], int], other: "Index") -> tuple[int, ...]:
        return tuple(map(function, self.offsets, other.offsets))

    def __add__(self, other: "Index") -> "Index":
        if self.base is None or other.base is None:
            variable = other if self.base is None else self
            return Index(variable.base, self.map(operator.add, other), variable.multiple)
        return Index(self.base + other.base, self.map(operator.add, other), math.gcd(self.multiple, other.multiple))

    def __sub__(self, other: "Index") -> "Index":
        return self + other * Index.of(-1)

    def __mul__(self, other: "Index") -> "Index":
        if self.base is None and other.base is None:
            return Index(None, self.map(operator.mul, other))
        if self.base is None and self.is_uniform:
            return other * self
        if self.base is not None and other.base is None and other.is_uniform:
            factor = other.offsets[0]
            return Index(self.base * factor, self.map(operator.mul, other), self.multiple * max(abs(factor), 1))
        return Index.of(self.scalar * other.scalar)

    def __floordiv__(self, other: "Index") -> "Index":
        if not self._base_is_divisible_by(other):
            return Index.of(floor_divmod(self.scalar, other.scalar)[0])
        return Index(None if self.base is None else div(self.base, other.scalar), self.map(operator.floordiv, other))

    def __mod__(self, other: "Index") -> "Index":
        if not self._base_is_divisible_by(other):
            return Index.of(floor_divmod(self.scalar, other.scalar)[1])
        return Index(None, self.map(operator.mod, other))

    def _base_is_divisible_by(self, other: "Index") -> bool:
        return other.base is None and (self.base is None or (other.is_uniform and self.multiple % other.scalar == 0))
