"""Element-wise DSL calls.

Bodies are built from node constructors, because TVM's operators would fold `x * 0` and lose a NaN.
"""

from collections.abc import Callable
from typing import Any

from tbe_ops.emulator.apache_tvm import tirx
from tbe_ops.emulator.tbe.dsl.operands import first_operand, matching_operand, scalar_operand
from tbe_ops.emulator.tbe.expr import Node, PrimExpr, constant, dtype_of, unwrap, wrap
from tbe_ops.emulator.tbe.graph import ELEWISE, SET_VALUE, Tensor, make_node
from tbe_ops.emulator.tbe.refusal import refusal

Scalar = PrimExpr | float

_COMPARISONS = {"lt": tirx.LT, "le": tirx.LE, "gt": tirx.GT, "ge": tirx.GE, "eq": tirx.EQ, "ne": tirx.NE}
_IMPL_MODES = ("high_performance", "high_precision")


def _unary(call: str, function: Callable[[Node], Node], operand: Tensor, impl_mode: str = _IMPL_MODES[0]) -> Tensor:
    x = first_operand(call, operand)
    if impl_mode not in _IMPL_MODES:
        raise refusal(f"{call}: impl_mode must be one of {', '.join(_IMPL_MODES)}, got {impl_mode!r}")
    return Tensor(make_node(ELEWISE, call, x.shape, lambda *i: function(x(*i))))


def _binary(call: str, function: Callable[[Node, Node], Node], lhs: Tensor, rhs: Tensor) -> Tensor:
    a = first_operand(call, lhs)
    b = matching_operand(call, rhs, a)
    return Tensor(make_node(ELEWISE, call, a.shape, lambda *i: function(a(*i), b(*i))))


def _with_scalar(call: str, function: Callable[[Node, Node], Node], operand: Tensor, scalar: Scalar) -> Tensor:
    return _unary(call, lambda x: function(x, scalar_operand(call, scalar, dtype_of(x))), operand)


def _reciprocal(x: Node) -> Node:
    return tirx.Div(constant(1, dtype_of(x)), x)


def vadd(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _binary("vadd", tirx.Add, lhs, rhs)


def vsub(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _binary("vsub", tirx.Sub, lhs, rhs)


def vmul(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _binary("vmul", tirx.Mul, lhs, rhs)


def vdiv(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _binary("vdiv", tirx.Div, lhs, rhs)


def vmax(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _binary("vmax", tirx.Max, lhs, rhs)


def vmin(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _binary("vmin", tirx.Min, lhs, rhs)


def vadds(raw_tensor: Tensor, scalar: Scalar) -> Tensor:
    return _with_scalar("vadds", tirx.Add, raw_tensor, scalar)


def vmuls(raw_tensor: Tensor, scalar: Scalar) -> Tensor:
    return _with_scalar("vmuls", tirx.Mul, raw_tensor, scalar)


def vmaxs(raw_tensor: Tensor, scalar: Scalar) -> Tensor:
    return _with_scalar("vmaxs", tirx.Max, raw_tensor, scalar)


def vmins(raw_tensor: Tensor, scalar: Scalar) -> Tensor:
    return _with_scalar("vmins", tirx.Min, raw_tensor, scalar)


def vabs(raw_tensor: Tensor) -> Tensor:
    return _unary("vabs", tirx.abs, raw_tensor)


def vexp(raw_tensor: Tensor) -> Tensor:
    return _unary("vexp", tirx.exp, raw_tensor)


def vlog(raw_tensor: Tensor, impl_mode: str = "high_performance") -> Tensor:
    return _unary("vlog", tirx.log, raw_tensor, impl_mode)


def vsqrt(raw_tensor: Tensor, impl_mode: str = "high_performance") -> Tensor:
    return _unary("vsqrt", tirx.sqrt, raw_tensor, impl_mode)


def vrec(raw_tensor: Tensor, impl_mode: str = "high_performance") -> Tensor:
    """Exact here, but an approximation on a chip."""
    return _unary("vrec", _reciprocal, raw_tensor, impl_mode)


def vrsqrt(raw_tensor: Tensor, impl_mode: str = "high_performance") -> Tensor:
    """Exact here, but an approximation on a chip."""
    return _unary("vrsqrt", lambda x: _reciprocal(tirx.sqrt(x)), raw_tensor, impl_mode)


def vcmpsel(
    lhs: Tensor,
    rhs: Tensor | Scalar | None = None,
    operation: str = "lt",
    slhs: Tensor | Scalar | None = None,
    srhs: Tensor | Scalar | None = None,
) -> Tensor:
    """`slhs` where `lhs` compares with `rhs` as `operation` says, else `srhs`."""
    x = first_operand("vcmpsel", lhs)
    if operation not in _COMPARISONS:
        raise refusal(f"vcmpsel: operation must be one of {', '.join(_COMPARISONS)}, got {operation!r}")

    def reader(value: Any, default: Any) -> Callable[..., Node]:
        value = default if value is None else value
        if isinstance(value, Tensor):
            return matching_operand("vcmpsel", value, x)
        scalar = scalar_operand("vcmpsel", value, lhs.dtype)
        return lambda *i: scalar

    bound, chosen = reader(rhs, 2.0), reader(slhs, lhs)
    otherwise = reader(srhs, rhs if isinstance(rhs, Tensor) else 0.0)

    def body(*i: Node) -> Node:
        return tirx.Select(_COMPARISONS[operation](x(*i), bound(*i)), chosen(*i), otherwise(*i))

    return Tensor(make_node(ELEWISE, "vcmpsel", x.shape, body))


def set_value(tensor: Tensor, condition: Callable[..., PrimExpr], value: Scalar | Callable[..., Scalar]) -> Tensor:
    """`value` where `condition` holds for the indices. A chip does this in place: see `patterns`."""
    x = first_operand("set_value", tensor)
    if not callable(condition) or isinstance(value, Tensor):
        raise refusal("set_value takes a function of the indices as condition, and a scalar or a function as value")

    def body(*i: Node) -> Node:
        indices = [wrap(index) for index in i]
        fill = unwrap(value(*indices) if callable(value) else value, tensor.dtype)
        if dtype_of(fill) != tensor.dtype:
            raise refusal(f"set_value needs a {tensor.dtype} value, got {dtype_of(fill)}")
        return tirx.Select(unwrap(condition(*indices)), fill, x(*i))

    return Tensor(make_node(SET_VALUE, "set_value", x.shape, body))
