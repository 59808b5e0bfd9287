"""Element-wise DSL calls.

Bodies are built from node constructors, because TVM's operators would fold `x * 0` and lose a NaN.
"""

from collections.abc import Callable

from tbe_ops.emulator.apache_tvm import tirx
from tbe_ops.emulator.tbe.common.op_context import is_unified
from tbe_ops.emulator.tbe.dsl.cast import cast_to, floor
from tbe_ops.emulator.tbe.dsl.operands import first_operand, matching_operand, require_tensor, scalar_operand
from tbe_ops.emulator.tbe.expr import ConstExpr, Node, PrimExpr, constant, dtype_of, unwrap, wrap
from tbe_ops.emulator.tbe.graph import ELEWISE, SET_VALUE, Tensor, make_node, to_te
from tbe_ops.emulator.tbe.refusal import not_emulated, refusal
from tbe_ops.emulator.tbe.state import current

Scalar = PrimExpr | float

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


def _relu(x: Node) -> Node:
    return tirx.Max(x, constant(0, dtype_of(x)))


def vadd(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _binary("vadd", tirx.Add, lhs, rhs)


def vsub(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _binary("vsub", tirx.Sub, lhs, rhs)


def vmul(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _binary("vmul", tirx.Mul, lhs, rhs)


def vdiv(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _binary("vdiv", lambda a, b: (tirx.FloorDiv if dtype_of(a) == "int64" else tirx.Div)(a, b), lhs, rhs)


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


def vrelu(raw_tensor: Tensor) -> Tensor:
    return _unary("vrelu", _relu, raw_tensor)


def vlrelu(raw_tensor: Tensor, alpha: Scalar = 0) -> Tensor:
    def leaky(x: Node, slope: Node) -> Node:
        return tirx.Select(tirx.LT(x, constant(0, dtype_of(x))), tirx.Mul(x, slope), x)

    if "float" not in str(first_operand("vlrelu", raw_tensor).dtype):
        raise not_emulated(f"vlrelu on {raw_tensor.dtype}")
    if isinstance(alpha, PrimExpr) and not (isinstance(alpha, ConstExpr) and alpha.dtype == raw_tensor.dtype):
        raise refusal(f"vlrelu takes a number or a {raw_tensor.dtype} constant as alpha, got {alpha!r}")
    return _with_scalar("vlrelu", leaky, raw_tensor, alpha)


def vaddrelu(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _binary("vaddrelu", lambda a, b: _relu(tirx.Add(a, b)), lhs, rhs)


def vsubrelu(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _binary("vsubrelu", lambda a, b: _relu(tirx.Sub(a, b)), lhs, rhs)


def clip(data: Tensor, max_value: Scalar, min_value: Scalar) -> Tensor:
    """As in CANN the bounds are added to `data * 0`, so an infinity gives NaN."""
    if "float" not in str(first_operand("clip", data).dtype):
        raise not_emulated(f"clip on {data.dtype}")
    zeros = vmuls(data, 0)
    return vmin(vmax(data, vadds(zeros, min_value)), vadds(zeros, max_value))


def vmod(lhs: Tensor, rhs: Tensor) -> Tensor:
    """`lhs - rhs * floor(lhs / rhs)`, in float32."""
    if str(first_operand("vmod", lhs).dtype) == "int64":
        raise not_emulated("vmod on int64")
    matching_operand("vmod", rhs, to_te(lhs))
    a, b = cast_to(lhs, "float32"), cast_to(rhs, "float32")
    whole = floor(vdiv(a, b), "float32" if "f322f32" in current().chip.dsl_dtypes["floor"] else "int32")
    return cast_to(vsub(a, vmul(b, cast_to(whole, "float32"))), lhs.dtype)


def _widened(call: str, product: Tensor, addend: Tensor) -> Tensor:
    """A float16 term may be added to a float32 one."""
    dtypes = (str(first_operand(call, product).dtype), str(require_tensor(call, addend).dtype))
    return cast_to(product, "float32") if dtypes == ("float16", "float32") else product


def vaxpy(lhs: Tensor, rhs: Tensor, scalar: Scalar) -> Tensor:
    """`lhs * scalar + rhs`."""
    return _binary("vaxpy", tirx.Add, vmuls(_widened("vaxpy", lhs, rhs), scalar), rhs)


def vmla(tensor_0: Tensor, tensor_1: Tensor, tensor_2: Tensor) -> Tensor:
    """`tensor_0 * tensor_1 + tensor_2`."""
    product = _binary("vmla", tirx.Mul, tensor_0, tensor_1)
    return _binary("vmla", tirx.Add, _widened("vmla", product, tensor_2), tensor_2)


def vmadd(tensor_0: Tensor, tensor_1: Tensor, tensor_2: Tensor) -> Tensor:
    """`tensor_0 * tensor_2 + tensor_1`."""
    return _binary("vmadd", tirx.Add, _binary("vmadd", tirx.Mul, tensor_0, tensor_2), tensor_1)


def vmaddrelu(tensor_0: Tensor, tensor_1: Tensor, tensor_2: Tensor) -> Tensor:
    if not is_unified() and "vmaddrelu" not in current().chip.intrinsics:
        raise refusal(f"the classic scheduler has no vmaddrelu on {current().chip.name}")
    return _unary("vmaddrelu", _relu, vmadd(tensor_0, tensor_1, tensor_2))


def vand(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _binary("vand", tirx.bitwise_and, lhs, rhs)


def vor(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _binary("vor", tirx.bitwise_or, lhs, rhs)


def vnot(raw_tensor: Tensor) -> Tensor:
    return _unary("vnot", tirx.bitwise_not, raw_tensor)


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
