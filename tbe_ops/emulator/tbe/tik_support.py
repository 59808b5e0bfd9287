"""Which TIK calls a chip has, and for which dtypes."""

from tbe_ops.core.chips import C100, C220, M200, M300, Chip

_WORDS = "float16 float32 int16 uint16 int32 uint32"
_ALL = f"{_WORDS} int8 uint8 int64 uint64 bfloat16"
_FRACTALS = "float16 int8 uint8"
_UNIFIED = (C100, M200)
_CORES = (*_UNIFIED, C220, M300)
CORES_WITHOUT_EMULATED_CUBE = (M300,)
CORES_WITH_GM_SCALARS = (M200, C220, M300)  # the others load a Scalar only from UB
ATOMIC_DTYPES = ("float32", "float16", "int16", "int32", "int8", "bfloat16")  # set_atomic_add's modes, from 1
_ATOMIC_MODES = {C100: 1, M200: 3, M300: 4, C220: 6}
# Each rounding mode's letter in the tables of conversions
ROUNDING_LETTERS = {
    "": "",
    "none": "",
    "round": "r",
    "floor": "f",
    "ceil": "c",
    "ceiling": "c",
    "to-zero": "z",
    "away-zero": "a",
}

# TIK's own limits, by the kind of core. Every other call follows the instruction that it is named after.
_TIK_ONLY: dict[str, dict[str, str]] = {
    "data_move": dict.fromkeys(_CORES, _ALL),
    "data_move_multi_nd2nz": {C220: f"{_WORDS} int8 uint8 bfloat16"},
    "load2dv1": {C100: _FRACTALS},
    "load2dv2": {M200: _FRACTALS, C220: f"{_FRACTALS} float32"},
    "vector_dup": {**dict.fromkeys(_UNIFIED, _WORDS), C220: f"{_WORDS} bfloat16", M300: _WORDS},
    "set_atomic_add": {core: " ".join(ATOMIC_DTYPES[:count]) for core, count in _ATOMIC_MODES.items()},
    "scalar_conv": dict.fromkeys(_CORES, "f322s32a f322s32f f322s32c f322s32z f322s32r s322f32 f322f16 f162f32"),
}
_INSTRUCTIONS = {
    "vec_dup": "vector_dup",
    **{f"vec_reduce_{name}": f"vc{name}" for name in ("add", "max", "min")},
    **{f"vcmp_{relation}": "vcmp" for relation in ("lt", "le", "gt", "ge", "eq", "ne")},
    "vec_trans_scatter": "vnchwconv",
    **{f"scalar_{name}": name for name in ("min", "max", "abs", "sqrt")},
}


def tik_dtypes(chip: Chip, call: str) -> frozenset[str] | None:
    """None if the chip lacks the call. `vconv` and `mmad` list conversions, such as `f162f32`."""
    name = _INSTRUCTIONS.get(call) or call.replace("vec_", "v", 1)
    if name not in _TIK_ONLY:
        return chip.intrinsics.get(name)
    dtypes = _TIK_ONLY[name].get(chip.core)
    return frozenset(dtypes.split()) if dtypes else None


def short_dtype(dtype: str) -> str:
    """As the instruction tables spell it: f16, bf16, s32, u8."""
    return dtype.replace("float", "f").replace("uint", "u").replace("int", "s")
