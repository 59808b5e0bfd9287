"""Running a float32 node in float16, and what to do about a dtype that a chip lacks."""

from collections.abc import Sequence

import numpy as np

from tbe_ops.core.chips import find_chip
from tbe_ops.core.declarations import Declaration, combinations_on
from tbe_ops.patterns import TensorType

_HALF = np.finfo("float16")


def narrowing(declaration: Declaration, inputs: Sequence[TensorType | None]) -> tuple[dict[int, str], dict[str, str]]:
    """The casts, by place, and the attributes with which a float32 node takes float16 and still gives float32.

    Both are empty unless the declaration lets an attribute choose every output's dtype.
    """
    if not (inputs[0] and inputs[0].dtype == "float32" and all(each.dtype_attribute for each in declaration.outputs)):
        return {}, {}
    first = {declaration.inputs[0].name: "float16"}
    casts = {
        place: "float16"
        for place, (each, given) in enumerate(zip(declaration.inputs, inputs, strict=False))
        if given and given.dtype == "float32" and (not place or "float32" not in each.fitting_dtypes(first))
    }
    return casts, {each.dtype_attribute: "float32" for each in declaration.outputs}


def misfit(weight: np.ndarray) -> str | None:
    """Why float16 cannot hold these values. Small ones may be flushed where they are lost beside larger ones anyway."""
    largest = max(weight.max(initial=0), -weight.min(initial=0))
    if not np.isfinite(largest):  # those stay as they are
        return misfit(weight[np.isfinite(weight)])
    if largest > _HALF.max:
        return f"it holds {largest:.6g}, and float16 ends at {_HALF.max:.0f}"
    if 0 < largest < _HALF.smallest_normal:
        return f"its largest value is {largest:.2g}, and float16 loses digits below {_HALF.smallest_normal:.2g}"
    return None


def remedy(declaration: Declaration, inputs: Sequence[TensorType | None], soc: str) -> str | None:
    """If the chip has the operator, but not for the first input's dtype."""
    name = declaration.inputs[0].name
    dtypes = dict.fromkeys(each[name][0] for each in combinations_on(declaration, find_chip(soc)))
    if not dtypes or not inputs[0] or inputs[0].dtype in dtypes:
        return None
    if narrowing(declaration, inputs)[0]:
        return "fuse it with --dtype float16, or convert it with a precision mode that rounds MatMul to float16"
    return f"export the model in {' or '.join(dtypes)}"
