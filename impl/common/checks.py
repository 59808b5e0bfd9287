"""What every operator needs in order to answer CANN's questions about its arguments."""

from __future__ import annotations

from typing import Any, Callable, Dict, Sequence

from tbe.common import platform

# CANN's description of a tensor: shape, ori_shape, format, ori_format, dtype and, for unknown shapes, range.
TensorInfo = Dict[str, Any]

UNKNOWN = -1

# Labels of a dense row-major tensor. `check_supported` sees them before CANN has chosen any format.
PLAIN_FORMATS = ("ND", "NCHW", "NHWC", "HWCN", "NCDHW", "NDHWC")


class UnsupportedError(RuntimeError):
    """The operator cannot run on these arguments. The message says why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


def verdict(check: Callable[..., object], *arguments: Any) -> tuple[bool, str]:
    """The answer to `check_supported`."""
    try:
        check(*arguments)
    except UnsupportedError as error:
        return False, str(error)
    return True, ""


def chip_dtypes() -> tuple[str, ...]:
    has_bfloat16 = platform.intrinsic_check_support("Intrinsic_vconv", "bf162f32")
    return ("float16", "bfloat16", "float32") if has_bfloat16 else ("float16", "float32")


def check_dtype(name: str, tensor: TensorInfo | None, allowed: Sequence[str], why: str = "") -> None:
    if tensor is not None and tensor["dtype"] not in allowed:
        choices = " or ".join(dict.fromkeys(allowed))
        raise UnsupportedError(f"{name} is {tensor['dtype']}, but must be {choices}{why}")


def has_path(name: str) -> bool:
    """Whether a core can copy along a path such as "ub2l1". TIK's own answers are stale until `Tik()` is made."""
    return platform.intrinsic_check_support(f"Intrinsic_data_move_{name}")


def check_tik_chip() -> None:
    chip = platform.get_soc_spec("FULL_SOC_VERSION")
    # Vector and Cube must be joined both ways, or be separate cores. A 310B has only the way there.
    is_served = has_path("ub2l1") == has_path("l0c2ub")
    require(is_served, f"the kernel is for cores like those of 310P, 910 and 910B, not for {chip}")


def may_equal(first: Sequence[int], second: Sequence[int]) -> bool:
    return len(first) == len(second) and all(a == b or UNKNOWN in (a, b) for a, b in zip(first, second))


def is_dynamic(*tensors: TensorInfo | None) -> bool:
    return any(UNKNOWN in tensor["shape"] for tensor in tensors if tensor is not None)
