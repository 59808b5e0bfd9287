"""DSL calls that change the dtype."""

from tbe_ops.emulator.apache_tvm import te, tirx
from tbe_ops.emulator.emulation import current
from tbe_ops.emulator.tbe.dsl.operands import require_tensor
from tbe_ops.emulator.tbe.expr import Node
from tbe_ops.emulator.tbe.graph import CAST, Tensor, make_node
from tbe_ops.emulator.tbe.refusal import BAD_DTYPE, not_emulated, refusal

_SHORT_NAMES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "int8": "s8",
    "uint8": "u8",
    "int16": "s16",
    "int32": "s32",
    "int64": "s64",
}


def _conversion(source: str, target: str) -> str:
    """The name in CANN's tables, such as `f162f32`."""
    for dtype in (source, target):
        if dtype not in _SHORT_NAMES:
            raise refusal(f"cannot convert {source} to {target}; use {', '.join(_SHORT_NAMES)}", BAD_DTYPE)
    return f"{_SHORT_NAMES[source]}2{_SHORT_NAMES[target]}"


def _is_direct(source: str, target: str) -> bool:
    name = _conversion(source, target)
    # The DSL builds the first two from other instructions; a "z" marks the truncating form.
    return name in ("s322s64", "s642s32") or not current().chip.intrinsics["vconv"].isdisjoint((name, f"{name}z"))


def _cast(x: te.Tensor, dtype: str) -> te.Tensor:
    return make_node(CAST, "cast_to", x.shape, lambda *i: tirx.Cast(dtype, x(*i)))


def cast_to(data: Tensor, dtype: str, f1628IntegerFlag: bool = True) -> Tensor:
    """Convert directly, or else through float32 or float16."""
    x = require_tensor("cast_to", data)
    if not f1628IntegerFlag:
        raise not_emulated("cast_to with f1628IntegerFlag=False")
    if dtype == data.dtype:
        return data
    if _is_direct(data.dtype, dtype):
        return Tensor(_cast(x, dtype))
    for step in ("float32", "float16"):
        if step not in (data.dtype, dtype) and _is_direct(data.dtype, step) and _is_direct(step, dtype):
            return Tensor(_cast(_cast(x, step), dtype))
    raise refusal(f"{current().chip.name} cannot convert {data.dtype} to {dtype}", BAD_DTYPE)


def round(raw_tensor: Tensor, dtype: str = "int32", decimals: int = 0) -> Tensor:
    """Round half to even: to a narrower float, or else to a whole number.

    CANN never reaches its own check of the conversion, and leaves the failure to the code generator.
    """
    x = require_tensor("round", raw_tensor)
    if decimals:
        raise not_emulated("round with decimals")
    chip = current().chip
    if _conversion(raw_tensor.dtype, dtype) not in chip.dsl_dtypes["round"]:
        raise refusal(f"{chip.name} cannot round {raw_tensor.dtype} to {dtype}", BAD_DTYPE)

    def body(*i: Node) -> Node:
        if dtype == raw_tensor.dtype:
            return tirx.nearbyint(x(*i))
        return tirx.Cast(dtype, x(*i) if "float" in dtype else tirx.nearbyint(x(*i)))

    return Tensor(make_node(CAST, "round", x.shape, body))
