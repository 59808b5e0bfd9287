"""DSL calls that compare and choose. Under the classic scheduler they convert operands that the chip does not take."""

from collections.abc import Callable
from typing import Any

from tbe_ops.emulator.apache_tvm import te, tirx
from tbe_ops.emulator.tbe.common.op_context import is_unified
from tbe_ops.emulator.tbe.dsl.cast import cast_to, convert_silently
from tbe_ops.emulator.tbe.dsl.elementwise import Scalar
from tbe_ops.emulator.tbe.dsl.operands import BitMask, first_operand, matching_operand, require_tensor, scalar_operand
from tbe_ops.emulator.tbe.expr import Node, PrimExpr
from tbe_ops.emulator.tbe.graph import ELEWISE, Tensor, describe_shape, make_node, same_shape, to_te
from tbe_ops.emulator.tbe.refusal import not_emulated, refusal
from tbe_ops.emulator.tbe.state import current

Operand = Tensor | Scalar
Reader = Callable[..., Node]

_COMPARISONS = {"lt": tirx.LT, "le": tirx.LE, "gt": tirx.GT, "ge": tirx.GE, "eq": tirx.EQ, "ne": tirx.NE}


def _comparison(call: str, operation: str) -> Callable[[Node, Node], Node]:
    if operation not in _COMPARISONS:
        raise refusal(f"{call}: operation must be one of {', '.join(_COMPARISONS)}, got {operation!r}")
    return _COMPARISONS[operation]


def _constant_reader(call: str, value: Any, dtype: str) -> Reader:
    scalar = scalar_operand(call, value, dtype)
    return lambda *i: scalar


def _readers(call: str, instruction: str, model: Tensor, *operands: Any) -> list[Reader]:
    """Each operand as a function of the indices. The tensors among them must be like `model`."""

    def converted(tensor: Tensor) -> te.Tensor:
        matching_operand(call, tensor, require_tensor(call, model))
        if not is_unified():
            (tensor,) = convert_silently([tensor], current().chip.intrinsics.get(instruction, ()))
        return first_operand(call, tensor)

    dtype = str(converted(model).dtype)
    return [converted(x) if isinstance(x, Tensor) else _constant_reader(call, x, dtype) for x in operands]


def vcmp(lhs: Tensor, rhs: Operand, operation: str = "lt", mode: str = "bool") -> Tensor:
    compare = _comparison("vcmp", operation)
    a, b = _readers("vcmp", "vcmp", lhs, lhs, rhs)
    if mode not in ("bool", "bit"):
        raise refusal(f"vcmp: mode must be bool or bit, got {mode!r}")
    if mode == "bit" and not is_unified():
        raise not_emulated("vcmp in mode 'bit' under the classic scheduler")
    as_bytes = mode == "bool" and lhs.dtype.endswith("int64") and is_unified()

    def body(*i: Node) -> Node:
        truth = compare(a(*i), b(*i))
        return tirx.Cast("int8", truth) if as_bytes else truth

    return (BitMask if mode == "bit" else Tensor)(make_node(ELEWISE, "vcmp", to_te(lhs).shape, body))


def vsel(condition: Tensor, lhs: Operand, rhs: Operand) -> Tensor:
    """`lhs` where `condition` holds, else `rhs`. Two scalars give float16."""
    if not isinstance(condition, Tensor) or condition.dtype not in ("bool", "uint1"):
        raise refusal(f"vsel needs a condition from vcmp, or a bool tensor, got {condition!r}")
    mask = to_te(condition)
    model = next((operand for operand in (lhs, rhs) if isinstance(operand, Tensor)), None)
    if model is None:
        if any(isinstance(operand, PrimExpr) and operand.dtype != "float16" for operand in (lhs, rhs)):
            raise refusal("vsel takes two scalars only as float16")
        chosen, otherwise = (_constant_reader("vsel", operand, "float16") for operand in (lhs, rhs))
        if not is_unified() and getattr(lhs, "value", lhs) == getattr(rhs, "value", rhs):
            raise refusal("vsel needs two scalars that differ")
    elif same_shape(mask.shape, to_te(model).shape):
        chosen, otherwise = _readers("vsel", "vsel", model, lhs, rhs)
    else:
        raise refusal(f"vsel needs operands of one shape, got {describe_shape(mask.shape)} and {model.shape}")
    result = Tensor(make_node(ELEWISE, "vsel", mask.shape, lambda *i: tirx.Select(mask(*i), chosen(*i), otherwise(*i))))
    return result if model is None else cast_to(result, model.dtype)


def vcmpsel(
    lhs: Tensor,
    rhs: Operand | None = None,
    operation: str = "lt",
    slhs: Operand | None = None,
    srhs: Operand | None = None,
) -> Tensor:
    """`slhs` where `lhs` compares with `rhs` as `operation` says, else `srhs`."""
    compare = _comparison("vcmpsel", operation)
    if srhs is None:
        srhs = rhs if isinstance(rhs, Tensor) else 0.0
    operands = (lhs, 2.0 if rhs is None else rhs, lhs if slhs is None else slhs, srhs)
    x, bound, chosen, otherwise = _readers("vcmpsel", "vsel", lhs, *operands)

    def body(*i: Node) -> Node:
        return tirx.Select(compare(x(*i), bound(*i)), chosen(*i), otherwise(*i))

    return Tensor(make_node(ELEWISE, "vcmpsel", to_te(lhs).shape, body))
