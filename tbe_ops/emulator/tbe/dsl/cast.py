"""DSL calls that change the dtype."""

from collections.abc import Callable, Collection, Sequence

from tbe_ops.emulator.apache_tvm import te, tirx
from tbe_ops.emulator.tbe.dsl.operands import require_tensor
from tbe_ops.emulator.tbe.expr import Node
from tbe_ops.emulator.tbe.graph import CAST, PLACEHOLDER, Tensor, kind_of, make_node, to_te, walk
from tbe_ops.emulator.tbe.refusal import BAD_DTYPE, not_emulated, refusal
from tbe_ops.emulator.tbe.state import current

_EXPLICIT = "cast_to"  # the name of a conversion that the operator asked for
_SHORT_NAMES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "bool": "s8",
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


def _convert(data: Tensor, dtype: str, name: str) -> Tensor:
    def cast(x: te.Tensor, target: str) -> te.Tensor:
        return make_node(CAST, name, x.shape, lambda *i: tirx.Cast(target, x(*i)))

    if dtype == data.dtype:
        return data
    if dtype == "bool":
        raise not_emulated("cast_to bool, which keeps the whole byte on a chip; use vcmp")
    if _is_direct(data.dtype, dtype):
        return Tensor(cast(to_te(data), dtype))
    for step in ("float32", "float16"):
        if step not in (data.dtype, dtype) and _is_direct(data.dtype, step) and _is_direct(step, dtype):
            return Tensor(cast(cast(to_te(data), step), dtype))
    raise refusal(f"{current().chip.name} cannot convert {data.dtype} to {dtype}", BAD_DTYPE)


def cast_to(data: Tensor, dtype: str, f1628IntegerFlag: bool = True) -> Tensor:
    """Convert directly, or else through float32 or float16."""
    require_tensor("cast_to", data)
    if not f1628IntegerFlag and data.dtype == "float16" and dtype in ("int8", "uint8"):
        raise not_emulated(f"cast_to {dtype} with f1628IntegerFlag=False")
    return _convert(data, dtype, _EXPLICIT)


def convert_silently(tensors: Sequence[Tensor], dtypes: Collection[str]) -> list[Tensor]:
    """How the classic scheduler's calls bring operands to one of `dtypes`: to float32 if they can, else to float16."""
    given = {tensor.dtype for tensor in tensors}
    if len(given) == 1 and given <= set(dtypes):
        return list(tensors)
    widens = "float32" in dtypes and all(_is_direct(dtype, "float32") for dtype in given - {"float32"})
    return [_convert(tensor, "float32" if widens else "float16", "auto_cast") for tensor in tensors]


def convert_back(outputs: Sequence[te.Tensor]) -> list[te.Tensor]:
    """The classic scheduler gives outputs the first input's dtype, unless the graph calls `cast_to` anywhere."""
    tensors = walk(outputs)
    dtypes = [str(tensor.dtype) for tensor in tensors if kind_of(tensor) == PLACEHOLDER]
    computed = [tensor for tensor in tensors if kind_of(tensor) != PLACEHOLDER]
    if not dtypes or dtypes[0] in ("bool", "uint64") or len(computed) == 1:
        return list(outputs)
    if any(tensor.op.name == _EXPLICIT for tensor in computed):
        return list(outputs)

    def stays(output: te.Tensor) -> bool:
        return output.op.name == "vcmp" or (dtypes[0] in ("float16", "float32") and str(output.dtype) == "int32")

    return [out if stays(out) else to_te(_convert(Tensor(out), dtypes[0], "auto_cast")) for out in outputs]


def _round(call: str, to_whole: Callable[[Node], Node], operand: Tensor, dtype: str) -> Tensor:
    """CANN does not always reach its own check of the conversion, and leaves the failure to the code generator."""
    x = require_tensor(call, operand)
    chip = current().chip
    if _conversion(operand.dtype, dtype) not in chip.dsl_dtypes[call]:
        raise refusal(f"{chip.name} cannot {call} {operand.dtype} to {dtype}", BAD_DTYPE)
    if dtype == operand.dtype:
        return Tensor(make_node(CAST, call, x.shape, lambda *i: to_whole(x(*i))))
    if "float" not in dtype:
        return Tensor(make_node(CAST, call, x.shape, lambda *i: tirx.Cast(dtype, to_whole(x(*i)))))
    if call != "round":
        raise not_emulated(f"{call} from {operand.dtype} to {dtype}")
    return Tensor(make_node(CAST, call, x.shape, lambda *i: tirx.Cast(dtype, x(*i))))


def round(raw_tensor: Tensor, dtype: str = "int32", decimals: int = 0) -> Tensor:
    """Round half to even: to a narrower float, or else to a whole number."""
    if decimals:
        raise not_emulated("round with decimals")
    return _round("round", tirx.nearbyint, raw_tensor, dtype)


def floor(raw_tensor: Tensor, dtype: str = "int32") -> Tensor:
    return _round("floor", tirx.floor, raw_tensor, dtype)


def ceil(raw_tensor: Tensor, dtype: str = "int32") -> Tensor:
    return _round("ceil", tirx.ceil, raw_tensor, dtype)


def trunc(raw_tensor: Tensor, dtype: str = "int32") -> Tensor:
    return _round("trunc", tirx.trunc, raw_tensor, dtype)
