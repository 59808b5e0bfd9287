"""`tbe.tvm.expr`: scalar expressions. Each wraps one of Apache TVM's and shows only what CANN's has."""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tbe_ops.emulator.apache_tvm import tirx, tvm
from tbe_ops.emulator.tbe.refusal import refusal

__all__ = ["ConstExpr", "FloatImm", "IntImm", "PrimExpr", "Var"]

Node = Any  # an expression of Apache TVM

_FLOAT32_MAX = 2.0**128 - 2.0**104
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103


@contextmanager
def as_refusal(action: str) -> Iterator[None]:
    """Apache TVM raises several kinds of error where CANN's raises a RuntimeError."""
    try:
        yield
    except (ValueError, TypeError, tvm.error.InternalError) as error:
        raise refusal(f"{action}: {error}") from error


def _binary(function: Callable[[Any, Any], Node], reflected: bool = False) -> Callable[[Any, Any], "PrimExpr"]:
    def method(self: "PrimExpr", other: Any) -> "PrimExpr":
        left, right = (other, self) if reflected else (self, other)
        return apply(function, left, right)

    return method


class PrimExpr:
    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def dtype(self) -> str:
        return dtype_of(self._node)

    def astype(self, dtype: str) -> "PrimExpr":
        with as_refusal("astype"):
            return wrap(self._node.astype(dtype))

    def same_as(self, other: object) -> bool:
        return isinstance(other, PrimExpr) and bool(self._node.same_as(other._node))

    __add__, __radd__ = _binary(operator.add), _binary(operator.add, reflected=True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, reflected=True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _binary(operator.truediv, reflected=True)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _binary(operator.floordiv, reflected=True)
    __mod__, __rmod__ = _binary(operator.mod), _binary(operator.mod, reflected=True)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)

    def __neg__(self) -> "PrimExpr":
        return self * -1

    def __eq__(self, other: object) -> Any:
        return self._equality(other, operator.eq)

    def __ne__(self, other: object) -> Any:
        return self._equality(other, operator.ne)

    def _equality(self, other: object, relation: Callable[[Any, Any], Any]) -> Any:
        if not is_scalar(other):
            return NotImplemented
        result = apply(relation, self, other)
        if isinstance(result, ConstExpr):
            return result
        if self.dtype.startswith(("float", "bfloat")) and not isinstance(other, PrimExpr):
            return result  # CANN would call it unequal in a Python `if`, whatever its value will be
        return _Equality(result._node, relation(self.same_as(other), True))

    def __hash__(self) -> int:
        return hash(self._node)

    def __bool__(self) -> bool:
        raise refusal("an expression has no truth value before the kernel runs; use tvm.all, tvm.any or tvm.select")

    def __repr__(self) -> str:
        return f"<{self.dtype} expression>"


class _Equality(PrimExpr):
    """`a == b` or `a != b`: a condition inside a compute, and a test of identity in a Python `if`."""

    def __init__(self, node: Node, truth: bool) -> None:
        super().__init__(node)
        self._truth = truth

    def __bool__(self) -> bool:
        return self._truth


class Var(PrimExpr):
    @property
    def name(self) -> str:
        return str(self._node.name)

    def __repr__(self) -> str:
        return self.name


class ConstExpr(PrimExpr):
    @property
    def value(self) -> Any:
        return self._node.value

    def __repr__(self) -> str:
        return repr(self.value)


class IntImm(ConstExpr):
    def __int__(self) -> int:
        return int(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __hash__(self) -> int:
        return hash(self.value)


class FloatImm(ConstExpr):
    def __float__(self) -> float:
        return float(self.value)


class IterVar(PrimExpr):
    """A reduction axis, which stands for its variable in arithmetic."""

    def __init__(self, axis: Node) -> None:
        super().__init__(axis.var)
        self._axis = axis

    @property
    def var(self) -> PrimExpr:
        return wrap(self._node)


def wrap(node: Node) -> PrimExpr:
    for apache_type, wrapper in ((tirx.Var, Var), (tirx.IntImm, IntImm), (tirx.FloatImm, FloatImm)):
        if isinstance(node, apache_type):
            return wrapper(node)
    return PrimExpr(node)


def dtype_of(node: Node) -> str:
    return str(node.ty.dtype)


def is_scalar(value: object) -> bool:
    return isinstance(value, PrimExpr | int | float)


def constant(value: float, dtype: str) -> Node:
    with as_refusal(f"the constant {value!r} as {dtype}"):
        if dtype == "float32" and _FLOAT32_MAX < abs(value) < _FLOAT32_OVERFLOW:
            value = math.copysign(_FLOAT32_MAX, value)  # the usual 3.4028235e38 rounds to it, yet Apache TVM refuses
        return tirx.const(float(value) if "float" in dtype else value, dtype)


def unwrap(value: object, dtype: str | None = None) -> Node:
    """A scalar as a node. A Python number takes `dtype`, or else TVM's default for its type."""
    if isinstance(value, PrimExpr):
        return value._node
    if not isinstance(value, int | float):
        raise refusal(f"expected a number or a scalar expression, got {type(value).__name__}")
    default = "bool" if isinstance(value, bool) else "int32" if isinstance(value, int) else "float32"
    return constant(value, dtype or default)


def apply(function: Callable[..., Node], *operands: object) -> PrimExpr:
    """Call one of Apache TVM's operators. Beside an expression, a Python number is typed by TVM's own rules."""
    symbolic = any(isinstance(operand, PrimExpr) for operand in operands)
    nodes = [x if symbolic and isinstance(x, int | float) else unwrap(x) for x in operands]
    with as_refusal(function.__name__):
        node = function(*nodes)
        # TVM defers == and != until it knows whether Python or a compute is asking.
        return wrap(node if tvm.ir.is_prim_expr(node) else node.asobject())
