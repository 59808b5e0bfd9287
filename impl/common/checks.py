"""What CANN tells an operator of its arguments and of the chip, held against the operator's declaration."""

from __future__ import annotations

from typing import Any, Dict, Mapping, Optional

from tbe.common import platform

from .declaration import Declaration
from .errors import UnsupportedError, require
from .shapes import UNKNOWN, Sizes

# CANN's description of a tensor: shape, ori_shape, format, ori_format, dtype and, for unknown shapes, range.
TensorInfo = Dict[str, Any]
TensorInfos = Mapping[str, Optional[TensorInfo]]  # by declared name; None if absent

# Labels of a dense row-major tensor. `check_supported` sees them before CANN has chosen any format.
PLAIN_FORMATS = ("ND", "NCHW", "NHWC", "HWCN", "NCDHW", "NDHWC")


def check_declared(declaration: Declaration, tensors: TensorInfos, attributes: Mapping[str, Any]) -> None:
    family = platform.get_soc_spec("SHORT_SOC_VERSION")
    require(family not in declaration.lacking_families, f"{declaration.op_type} has no kernel for {family}")
    dtypes = {name: tensor["dtype"] for name, tensor in tensors.items() if tensor}
    for each in declaration.inputs:
        fitting = [dtype for dtype in declaration.dtypes_of(each.name) if dtype in each.on_chip and has_dtype(dtype)]
        if each.name in dtypes:
            reason = f"{each.name} is {dtypes[each.name]}, but on this chip it must be {' or '.join(fitting)}"
            require(dtypes[each.name] in fitting, reason)
    # CANN's precision modes change an output's dtype and leave its attribute alone, so the output has the last word.
    declaration.check_dtypes(dtypes)
    for name, tensor in tensors.items():
        formats = dict.fromkeys(stored.get(name, "ND") for stored in declaration.formats)
        if tensor and tensor["format"] not in (*PLAIN_FORMATS, *formats):
            raise UnsupportedError(f"{name} is in {tensor['format']}, but must be in {' or '.join(formats)}")
    declared_sizes(declaration, tensors, attributes)


def declared_sizes(declaration: Declaration, tensors: TensorInfos, attributes: Mapping[str, Any]) -> Sizes:
    shapes = {name: list(tensor["ori_shape"]) for name, tensor in tensors.items() if tensor}
    for each in declaration.inputs:
        require(shapes.get(each.name) != [-2], f"{each.name}'s rank must be known")
    sizes = Sizes(declaration, shapes, attributes, on_chip=True)
    for name, symbols in sizes.symbols.items():
        for axis, symbol in enumerate(symbols):
            if symbol in sizes.fixed_on_chip and sizes.values[symbol] == UNKNOWN:
                raise UnsupportedError(
                    f"{name} has shape {shapes[name]}, but the size of its axis {axis} must be known"
                )
    return sizes


def has_dtype(dtype: str) -> bool:
    return dtype != "bfloat16" or platform.intrinsic_check_support("Intrinsic_vconv", "bf162f32")


def has_path(name: str) -> bool:
    """Whether a core can copy along a path such as "ub2l1". TIK's own answers are stale until `Tik()` is made."""
    return platform.intrinsic_check_support(f"Intrinsic_data_move_{name}")


def check_tik_chip() -> None:
    chip = platform.get_soc_spec("FULL_SOC_VERSION")
    # Vector and Cube must be joined both ways, or be separate cores. A 310B has only the way there.
    is_served = has_path("ub2l1") == has_path("l0c2ub")
    require(is_served, f"the kernel is for cores like those of 310P, 910 and 910B, not for {chip}")


def is_dynamic(*tensors: TensorInfo | None) -> bool:
    return any(UNKNOWN in tensor["shape"] for tensor in tensors if tensor is not None)
