"""FusedRope: rotary position embedding. Each pair (a, b) of a head becomes (a·cos − b·sin, b·cos + a·sin).

The compute defines the operator. CANN cannot schedule slices mixed with arithmetic, so the kernel is written in TIK.
"""

from __future__ import annotations

from typing import Any

from tbe import tvm
from tbe.common.register import register_op_compute, register_operator
from tbe.common.utils import para_check

from .common.checks import (
    UNKNOWN,
    TensorInfo,
    check_dtype,
    check_tik_chip,
    chip_dtypes,
    is_dynamic,
    may_equal,
    require,
    verdict,
)
from .rope.kernel import build_kernel
from .rope.tiling import MAX_HEAD_SIZE, Problem, capacity

OP_TYPE = "FusedRope"


@register_op_compute(OP_TYPE, op_mode="dynamic", support_fusion=False)
def fused_rope_compute(
    x: tvm.Tensor,
    cos: tvm.Tensor,
    sin: tvm.Tensor,
    positions: tvm.Tensor | None,
    y: TensorInfo,
    mode: str = "half",
    layout: str = "BSND",
    rotary_dim: int = 0,
    kernel_name: str = "fused_rope",
) -> tvm.Tensor:
    """The operator's definition."""
    rotated = rotary_dim or int(x.shape[-1])
    distance = rotated // 2 if mode == "half" else 1  # between the two elements of a pair
    has_value_per_pair = int(cos.shape[-1]) < rotated

    def per_token(tensor: tvm.Tensor, batch: Any, token: Any) -> Any:
        """Indices into a tensor whose batch axis may be 1."""
        return tvm.min(batch, tensor.shape[0] - 1), token

    def table_row(batch: Any, token: Any) -> Any:
        if positions is not None:
            return (positions[token] if len(positions.shape) == 1 else positions[per_token(positions, batch, token)],)
        return (token,) if len(cos.shape) == 2 else per_token(cos, batch, token)

    def rotate(i0: Any, i1: Any, i2: Any, element: Any) -> Any:
        row = table_row(i0, i1 if layout == "BSND" else i2)
        own = tvm.min(element, rotated - 1)  # elements past the rotated part must still index within bounds
        is_second = own // distance % 2
        pair = own // (2 * distance) * distance + own % distance
        entry = (*row, pair if has_value_per_pair else own)
        partner = x[i0, i1, i2, own + distance - is_second * (2 * distance)].astype("float32")
        value = x[i0, i1, i2, element].astype("float32")
        signed_partner = tvm.select(is_second > 0, partner, partner * -1.0)
        turned = value * cos[entry].astype("float32") + signed_partner * sin[entry].astype("float32")
        return tvm.select(element < rotated, turned, value).astype(x.dtype)

    return tvm.compute(x.shape, rotate, name="y")


@register_operator(OP_TYPE)
@para_check.check_op_params(
    para_check.REQUIRED_INPUT,
    para_check.REQUIRED_INPUT,
    para_check.REQUIRED_INPUT,
    para_check.OPTION_INPUT,
    para_check.REQUIRED_OUTPUT,
    para_check.OPTION_ATTR_STR,
    para_check.OPTION_ATTR_STR,
    para_check.OPTION_ATTR_INT,
    para_check.KERNEL_NAME,
)
def fused_rope(
    x: TensorInfo,
    cos: TensorInfo,
    sin: TensorInfo,
    positions: TensorInfo | None,
    y: TensorInfo,
    mode: str = "half",
    layout: str = "BSND",
    rotary_dim: int = 0,
    kernel_name: str = "fused_rope",
) -> None:
    """Build the kernel. The last sizes of x and of the tables must be known. `rotary_dim` 0 rotates whole heads."""
    build_kernel(_problem(x, cos, sin, positions, y, mode, layout, rotary_dim), kernel_name)


def check_supported(
    x: TensorInfo,
    cos: TensorInfo,
    sin: TensorInfo,
    positions: TensorInfo | None,
    y: TensorInfo,
    mode: str = "half",
    layout: str = "BSND",
    rotary_dim: int = 0,
    kernel_name: str = "fused_rope",
) -> tuple[bool, str]:
    """Whether the kernel can be built for these arguments and, if not, why."""
    return verdict(_problem, x, cos, sin, positions, y, mode, layout, rotary_dim)


def _problem(
    x: TensorInfo,
    cos: TensorInfo,
    sin: TensorInfo,
    positions: TensorInfo | None,
    y: TensorInfo,
    mode: str,
    layout: str,
    rotary_dim: int,
) -> Problem:
    check_tik_chip()
    check_dtype("x", x, chip_dtypes(), " on this chip")
    check_dtype("cos", cos, [x["dtype"], "float32"])
    check_dtype("sin", sin, [cos["dtype"]])
    check_dtype("positions", positions, ["int32", "int64"])
    check_dtype("y", y, [x["dtype"]])
    require(mode in ("half", "interleaved"), f"mode is {mode!r}, but must be 'half' or 'interleaved'")
    require(layout in ("BSND", "BNSD"), f"layout is {layout!r}, but must be 'BSND' or 'BNSD'")

    shape = tuple(x["shape"])
    require(len(shape) == 4, f"x has shape {shape}, but must have 4 dimensions")
    require(0 < shape[-1] <= MAX_HEAD_SIZE, f"x has shape {shape}, but needs a known head size up to {MAX_HEAD_SIZE}")
    rotated = rotary_dim or shape[-1]
    require(0 < rotated <= shape[-1] and rotated % 2 == 0, f"cannot rotate {rotated} elements of x {shape} in pairs")
    _check_tables(cos, sin, positions, (shape[0], shape[layout.index("S")]), rotated)
    problem = Problem(
        x_shape=shape,
        table_shape=tuple(cos["shape"]),
        positions_shape=None if positions is None else tuple(positions["shape"]),
        dtype=x["dtype"],
        table_dtype=cos["dtype"],
        positions_dtype=None if positions is None else positions["dtype"],
        mode=mode,
        layout=layout,
        rotated=rotated,
        is_dynamic=is_dynamic(x, cos, sin, positions, y),
    )
    capacity(problem)  # refuses what UB cannot hold
    return problem


def _check_tables(
    cos: TensorInfo, sin: TensorInfo, positions: TensorInfo | None, tokens: tuple[int, int], rotated: int
) -> None:
    shape, length = list(cos["shape"]), tokens[1]

    def is_per_token(sizes: list[int]) -> bool:
        return may_equal(sizes, tokens) or may_equal(sizes, [1, length])

    require(may_equal(sin["shape"], shape), f"sin has shape {sin['shape']}, but must be like cos, {shape}")
    require(shape[-1:] in ([rotated // 2], [rotated]), f"cos {shape} must be {rotated // 2} or {rotated} wide")
    if positions is not None:
        sizes = list(positions["shape"])
        require(len(shape) == 2 and shape[0], f"cos has shape {shape}, but with positions it must be [length, ·]")
        require(may_equal(sizes, [length]) or is_per_token(sizes), f"positions {sizes} must be [S] or [B, S], {tokens}")
    elif len(shape) == 2:
        require(shape[0] == UNKNOWN or shape[0] >= length, f"cos {shape} needs a row for each of {length} positions")
    else:
        require(is_per_token(shape[:-1]), f"cos has shape {shape}, but must be [length, ·] or [B, S, ·], {tokens}")
