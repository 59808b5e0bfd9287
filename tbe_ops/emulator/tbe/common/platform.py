"""`tbe.common.platform`: what the current chip has."""

import re
from typing import Any

from tbe_ops.core.chips import CHIPS
from tbe_ops.emulator.tbe.refusal import refusal
from tbe_ops.emulator.tbe.state import current
from tbe_ops.emulator.tbe.tik_support import tik_dtypes

ASCEND_310 = "Ascend310"
ASCEND_310B = "Ascend310B"
ASCEND_310P = "Ascend310P"
ASCEND_910 = "Ascend910"
ASCEND_910B = "Ascend910B"
ASCEND_910_93 = "Ascend910_93"

scope_gm = "global"
scope_ubuf = "local.UB"
scope_cbuf = "local.L1"
scope_ca = "local.L0A"
scope_cb = "local.L0B"
scope_cc = "local.L0C"

SOC_VERSION = "SOC_VERSION"
FULL_SOC_VERSION = "FULL_SOC_VERSION"
SHORT_SOC_VERSION = "SHORT_SOC_VERSION"
AICORE_TYPE = "AICORE_TYPE"
CORE_NUM = "CORE_NUM"
UB_SIZE = "UB_SIZE"
L1_SIZE = "L1_SIZE"
L2_SIZE = "L2_SIZE"
L0A_SIZE = "L0A_SIZE"
L0B_SIZE = "L0B_SIZE"
L0C_SIZE = "L0C_SIZE"
CUBE_SIZE = "CUBE_SIZE"
CUBE_VECTOR_SPLIT = "CUBE_VECTOR_SPLIT"

BLOCK_IN = BLOCK_OUT = BLOCK_REDUCE = C0_SIZE = 16
VECTOR_INST_BLOCK_NUM = 8
VECTOR_INST_BLOCK_WIDTH = 256
VECTOR_INST_MAX_REPEAT_TIMES = 255

__all__ = [
    "api_check_support",
    "get_bit_len",
    "get_block_size",
    "get_soc_spec",
    "intrinsic_check_support",
    "set_current_compile_soc_info",
]
__all__ += [name for name in dir() if (name.isupper() and name != "CHIPS") or name.startswith("scope_")]


def set_current_compile_soc_info(
    soc_version: str, core_type: str | None = "AiCore", aicore_num: int | str | None = None, l1_fusion: Any = None
) -> str:
    """Change the chip for the rest of the `emulate` block. CANN takes only the exact name."""
    if soc_version not in CHIPS:
        raise refusal(f"soc_version {soc_version!r} is not one of {', '.join(CHIPS)}")
    chip = CHIPS[soc_version]
    core_type = core_type or "AiCore"
    cores = {"AiCore": chip.ai_cores, "VectorCore": chip.vector_cores}.get(core_type)
    if not cores:
        raise refusal(f"{chip.name} has no core of type {core_type!r}")
    limit = str(aicore_num or 0)
    if not limit.isdecimal() or int(limit) > cores:
        raise refusal(f"aicore_num must be from 1 to {cores} on {chip.name}, got {aicore_num!r}")
    emulation = current()
    emulation.chip, emulation._core_type, emulation._core_limit = chip, core_type, int(limit) or None
    return "success"


def get_soc_spec(key: str) -> Any:
    emulation = current()
    chip = emulation.chip
    cores = chip.vector_cores if emulation._core_type == "VectorCore" else chip.ai_cores
    specs = {
        SOC_VERSION: chip.name,
        FULL_SOC_VERSION: chip.name,
        SHORT_SOC_VERSION: chip.short_name,
        AICORE_TYPE: emulation._core_type,
        CORE_NUM: emulation._core_limit or cores,
        UB_SIZE: chip.ub_size,
        L1_SIZE: chip.l1_size,
        L2_SIZE: chip.l2_size,
        L0A_SIZE: chip.l0a_size,
        L0B_SIZE: chip.l0b_size,
        L0C_SIZE: chip.l0c_size,
        CUBE_SIZE: [BLOCK_IN, BLOCK_REDUCE, BLOCK_OUT],
        CUBE_VECTOR_SPLIT: int(chip.cube_vector_split),
    }
    if key not in specs:
        raise refusal(f"get_soc_spec has no key {key!r}; it has {', '.join(specs)}")
    return specs[key]


def get_block_size() -> int:
    """Bytes in one block of the unified buffer."""
    return VECTOR_INST_BLOCK_WIDTH // VECTOR_INST_BLOCK_NUM


def get_bit_len(dtype: str) -> int:
    """The number in a dtype's name."""
    digits = re.search(r"\d+$", dtype)
    if digits is None:
        raise refusal(f"the name of the dtype {dtype!r} does not end in its number of bits")
    return int(digits[0])


def _check_strings(intrinsic: object, dtype: object) -> None:
    if not (isinstance(intrinsic, str) and isinstance(dtype, str)):
        raise refusal(f"the name and the dtype must be strings, got {intrinsic!r} and {dtype!r}")


def _lists(dtypes: frozenset[str] | None, dtype: str) -> bool:
    return dtypes is not None and (not dtype or dtype in dtypes)


def api_check_support(intrinsic: str, dtype: str = "") -> bool:
    """Whether a call such as `tbe.dsl.vexp` takes `dtype` on this chip."""
    _check_strings(intrinsic, dtype)
    namespace, _, call = intrinsic.rpartition(".")
    if namespace == "tik":
        # CANN's table for this question omits one call that its TIK does take.
        return call != "data_move_multi_nd2nz" and _lists(tik_dtypes(current().chip, call), dtype)
    return namespace in ("tbe.dsl", "te.lang.cce") and _lists(current().chip.dsl_dtypes.get(call), dtype)


def intrinsic_check_support(intrinsic: str, dtype: str = "") -> bool:
    """Whether this chip has an instruction such as `Intrinsic_vexp` for `dtype`."""
    _check_strings(intrinsic, dtype)
    if not intrinsic.startswith("Intrinsic_"):
        raise refusal(f"an intrinsic's name starts with Intrinsic_, got {intrinsic!r}")
    return _lists(current().chip.intrinsics.get(intrinsic.removeprefix("Intrinsic_")), dtype)
