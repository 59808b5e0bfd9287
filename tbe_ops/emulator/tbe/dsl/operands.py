"""Checks of a DSL call's operands. Each returns the operand as Apache TVM's object."""

from tbe_ops.emulator.apache_tvm import te, tirx
from tbe_ops.emulator.tbe.expr import Node, PrimExpr, is_scalar, unwrap
from tbe_ops.emulator.tbe.graph import Tensor, describe_shape, same_shape, to_te
from tbe_ops.emulator.tbe.refusal import UNSUPPORTED, not_emulated, refusal
from tbe_ops.emulator.tbe.state import current

_SIMPLE_SCALARS = (
    tirx.IntImm,
    tirx.FloatImm,
    tirx.Var,
    tirx.Add,
    tirx.Sub,
    tirx.Mul,
    tirx.Div,
    tirx.FloorDiv,
    tirx.FloorMod,
    tirx.Min,
    tirx.Max,
)


class BitMask(Tensor):
    """What `vcmp` gives in mode "bit". A chip packs it eight to a byte; the graph holds it as bool."""

    @property
    def dtype(self) -> str:
        return "uint1"


def require_tensor(call: str, value: object) -> te.Tensor:
    if not isinstance(value, Tensor):
        raise refusal(f"{call} needs a tensor, got {type(value).__name__}")
    if isinstance(value, BitMask):
        raise not_emulated(f"{call} on a mask of bits; only vsel takes one")
    return to_te(value)


def require_dtype(call: str, dtype: str, code: str = UNSUPPORTED) -> None:
    chip = current().chip
    dtypes = chip.dsl_dtypes[call]
    if dtype not in dtypes:
        raise refusal(f"{call} does not take {dtype} on {chip.name}, only {', '.join(sorted(dtypes))}", code)


def first_operand(call: str, value: object, code: str = UNSUPPORTED) -> te.Tensor:
    """A tensor in a dtype that `call` takes on this chip."""
    tensor = require_tensor(call, value)
    require_dtype(call, str(tensor.dtype), code)
    return tensor


def matching_operand(call: str, value: object, first: te.Tensor) -> te.Tensor:
    """A tensor with the dtype and shape of `first`. CANN skips unknown dimensions; here they must match too."""
    tensor = require_tensor(call, value)
    if str(tensor.dtype) != str(first.dtype):
        raise refusal(f"{call} needs operands of one dtype, got {first.dtype} and {tensor.dtype}; use cast_to")
    if not same_shape(first.shape, tensor.shape):
        shapes = f"{describe_shape(first.shape)} and {describe_shape(tensor.shape)}"
        raise refusal(f"{call} needs operands of one shape, got {shapes}; use broadcast")
    return tensor


def scalar_operand(call: str, value: object, dtype: str) -> Node:
    """A number, a constant or a variable, converted to `dtype`."""
    if not is_scalar(value):
        raise refusal(f"{call} needs a scalar, got {type(value).__name__}")
    if isinstance(value, PrimExpr) and not isinstance(unwrap(value), _SIMPLE_SCALARS):
        kind = type(unwrap(value)).__name__
        raise refusal(f"{call} takes a constant, a variable or arithmetic on them as its scalar, not a {kind}")
    return unwrap(value.astype(dtype) if isinstance(value, PrimExpr) else value, dtype)
