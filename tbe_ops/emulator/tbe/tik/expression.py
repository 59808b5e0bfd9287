"""Scalars and expressions. An expression is read anew wherever it is used, as in CANN."""

from collections.abc import Callable
from typing import Any, NoReturn

from tbe_ops.emulator.tbe.tik.arithmetic import DTYPES, FLOATS, INTEGERS, NAMES, RANGES
from tbe_ops.emulator.tbe.tik.program import Assign, Code
from tbe_ops.emulator.tbe.tik.recorder import PartlyOffered, Recorder, Scope, here, not_emulated, only_defaults, require
from tbe_ops.emulator.tbe.tik.trap import Trap


def constant(value: Any, dtype: str) -> Code:
    require(isinstance(value, int | float), f"expected a number, a Scalar or an expression, got {type(value).__name__}")
    if dtype in FLOATS:
        return repr(NAMES[dtype](value))
    low, high = RANGES.get(dtype, (0, 1))
    require(low <= value <= high, f"the constant {value} does not fit {dtype}", "overflow")
    require(value == int(value), f"the constant {value} is no {dtype}")
    return f"({int(value)})"


def converted(code: Code, source: str, target: str) -> Code:
    if source == target:
        return code
    if source in FLOATS and target not in FLOATS:
        return f"{target}(truncate({code}))"
    widens = source in RANGES and target in RANGES and min(RANGES[target]) <= min(RANGES[source])
    return code if widens and max(RANGES[source]) <= max(RANGES[target]) else f"{target}({code})"


def _common_dtype(left: str, right: str) -> str:
    return max(left, right, key=lambda name: (name in FLOATS, DTYPES[name].itemsize, name.startswith("u")))


def _operator(template: str, *, reflected: bool = False, floats: str | None = None) -> Callable[..., "Expr"]:
    def apply(self: "Expr", other: Any) -> "Expr":
        dtype, codes, scopes = self._pair(other)
        if dtype not in INTEGERS and not (floats and dtype == "float32"):
            raise not_emulated(f"this operator on Scalars of {dtype}")
        code = (floats if floats and dtype in FLOATS else template).format(*(codes[::-1] if reflected else codes))
        return Expr(f"({code})" if dtype == "int64" else f"{dtype}({code})", dtype, scopes)

    return apply


def _comparison(symbol: str) -> Callable[..., Any]:
    def compare(self: "Expr", other: Any) -> "Expr":
        dtype, (left, right), scopes = self._pair(other)
        require(dtype != "float16", "Scalars of float16 cannot be compared")
        return Expr(f"({left} {symbol} {right})", "bool", scopes)

    return compare


class Expr(PartlyOffered):
    def __init__(self, code: Code, dtype: str, scopes: frozenset[Scope]) -> None:
        self._code, self.dtype, self._scopes = code, dtype, scopes

    def _pair(self, other: Any) -> tuple[str, tuple[Code, Code], frozenset[Scope]]:
        if not isinstance(other, Expr):  # a Python number takes this side's dtype, however narrow
            return self.dtype, (self._code, constant(other, self.dtype)), self._scopes
        dtype = _common_dtype(self.dtype, other.dtype)
        codes = converted(self._code, self.dtype, dtype), converted(other._code, other.dtype, dtype)
        return dtype, codes, self._scopes | other._scopes

    __add__ = __radd__ = _operator("{} + {}", floats="{} + {}")
    __mul__ = __rmul__ = _operator("{} * {}", floats="{} * {}")
    __sub__ = _operator("{} - {}", floats="{} - {}")
    __rsub__ = _operator("{} - {}", floats="{} - {}", reflected=True)
    __floordiv__ = __truediv__ = _operator("quotient({}, {})", floats="ratio({}, {})")
    __rfloordiv__ = __rtruediv__ = _operator("quotient({}, {})", floats="ratio({}, {})", reflected=True)
    __mod__ = _operator("remainder({}, {})")
    __rmod__ = _operator("remainder({}, {})", reflected=True)
    __lshift__, __rshift__ = _operator("{} << {}"), _operator("{} >> {}")
    __and__, __or__, __xor__ = _operator("{} & {}"), _operator("{} | {}"), _operator("{} ^ {}")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __neg__(self) -> "Expr":
        return self * -1

    def __hash__(self) -> int:
        return hash(self._code)

    def __bool__(self) -> NoReturn:
        cause = "a run-time value cannot steer Python's if, and, or, not, min or max; use if_scope, tik.all or tik.any"
        raise Trap("argument", cause, here())

    def astype(self, dtype: str) -> "Expr":
        require(dtype in NAMES and dtype in DTYPES, f"{dtype!r} is not a Scalar's dtype")
        return Expr(converted(self._code, self.dtype, dtype), dtype, self._scopes)


class Variable(Expr):
    def __init__(self, recorder: Recorder, dtype: str, name: str) -> None:
        require(dtype in (*INTEGERS, "float16", "float32"), f"{dtype!r} is not a Scalar's dtype")
        require(isinstance(name, str) and name.isidentifier(), f"{name!r} is not a valid name")
        super().__init__(recorder.new_variable(), dtype, frozenset({recorder.scope}))
        self._recorder, self.name = recorder, name


class InputScalar(Variable):
    """A kernel argument that is passed by value."""


class Scalar(Variable):
    def set_as(self, value: Any, src_offset: Any = None) -> None:
        only_defaults("set_as", src_offset=src_offset is not None)
        if hasattr(value, "_load"):
            value = value._load(self.dtype)
        self._assign(code_of(self._recorder, value, self.dtype))

    def _assign(self, code: Code) -> None:
        self._recorder.check_assignable(self._scopes)
        self._recorder.emit(Assign(self._code, code, here()))


Integer = int | Expr


def code_of(recorder: Recorder, value: Any, dtype: str) -> Code:
    """`value` as a `dtype`, at this point of the kernel."""
    if not isinstance(value, Expr):
        return constant(value, dtype)
    recorder.check_visible(value._scopes)
    return converted(value._code, value.dtype, dtype)


def integer_code(recorder: Recorder, value: Any, name: str) -> Code:
    if isinstance(value, Expr):
        require(value.dtype in INTEGERS, f"{name} must be an integer, got an expression of {value.dtype}")
        return code_of(recorder, value, value.dtype)
    require(isinstance(value, int), f"{name} must be an int, a Scalar or an expression, got {type(value).__name__}")
    return str(int(value))


def truth(condition: Any) -> Expr:
    if isinstance(condition, Expr):
        require(condition.dtype not in FLOATS, "a condition cannot be a floating-point value")
        return Expr(condition._code, "bool", condition._scopes)
    require(isinstance(condition, int), f"a condition must be a bool or an expression, got {type(condition).__name__}")
    return Expr(str(bool(condition)), "bool", frozenset())


def _joined(word: str, conditions: tuple[Any, ...]) -> Expr:
    require(conditions, "tik.all and tik.any take at least one condition")
    parts = [truth(condition) for condition in conditions]
    scopes = frozenset(scope for part in parts for scope in part._scopes)
    return Expr(f"bool({f' {word} '.join(part._code for part in parts)})", "bool", scopes)


def all_of(*args: Any) -> Expr:
    return _joined("and", args)


def any_of(*args: Any) -> Expr:
    return _joined("or", args)


def negate(cond: Any) -> Expr:
    condition = truth(cond)
    return Expr(f"(not {condition._code})", "bool", condition._scopes)
