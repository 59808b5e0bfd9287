"""`te.platform`: a part of `tbe.common.platform`, with an older name for choosing the chip."""

from typing import Any

from tbe_ops.emulator.tbe.common import platform

__all__ = ["api_check_support", "get_soc_spec", "intrinsic_check_support", "te_set_version"]  # noqa: F822
__all__ += ["AICORE_TYPE", "CORE_NUM", "L0A_SIZE", "L1_SIZE", "SHORT_SOC_VERSION", "UB_SIZE"]  # noqa: F822
__all__ += [name for name in platform.__all__ if name.startswith(("scope_", "BLOCK_", "VECTOR_", "C0_"))]


def te_set_version(soc_version: str, core_type: str = "AiCore", aicore_num: int | str | None = None) -> str:
    return platform.set_current_compile_soc_info(soc_version, core_type, aicore_num)


def __getattr__(name: str) -> Any:
    return getattr(platform, name)
