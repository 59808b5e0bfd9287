"""FusedRope: rotary position embedding. Each pair (a, b) of a head becomes (a·cos − b·sin, b·cos + a·sin).

The compute defines the operator. CANN cannot schedule slices mixed with arithmetic, so the kernel is written in TIK.
"""

from __future__ import annotations

from typing import Any

from tbe import tvm

from .common.checks import TensorInfo, check_tik_chip, is_dynamic
from .common.entry import compute, entry, support_check
from .common.errors import require
from .declarations.rope import ROPE
from .rope.kernel import build_kernel
from .rope.tiling import MAX_HEAD_SIZE, Problem, choose_tiles, default_tiles


@compute(ROPE)
def fused_rope_compute(
    x: tvm.Tensor,
    cos: tvm.Tensor,
    sin: tvm.Tensor,
    positions: tvm.Tensor | None,
    y: TensorInfo,
    mode: str,
    layout: str,
    rotary_dim: int,
    kernel_name: str,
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


@entry(ROPE)
def fused_rope(
    x: TensorInfo,
    cos: TensorInfo,
    sin: TensorInfo,
    positions: TensorInfo | None,
    y: TensorInfo,
    mode: str,
    layout: str,
    rotary_dim: int,
    kernel_name: str,
) -> None:
    """Build the kernel. The last sizes of x and of the tables must be known. `rotary_dim` 0 rotates whole heads."""
    problem = problem_of(x, cos, sin, positions, y, mode, layout, rotary_dim)
    build_kernel(problem, choose_tiles(problem), kernel_name)


def problem_of(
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
    shape, table_shape = tuple(x["shape"]), tuple(cos["shape"])
    require(0 < shape[-1] <= MAX_HEAD_SIZE, f"x has shape {shape}, but needs a known head size up to {MAX_HEAD_SIZE}")
    require(table_shape[-1] > 0, f"cos has shape {table_shape}, but its width must be known")
    problem = Problem(
        x_shape=shape,
        table_shape=table_shape,
        positions_shape=None if positions is None else tuple(positions["shape"]),
        dtype=x["dtype"],
        table_dtype=cos["dtype"],
        positions_dtype=None if positions is None else positions["dtype"],
        mode=mode,
        layout=layout,
        rotated=rotary_dim or shape[-1],
        is_dynamic=is_dynamic(x, cos, sin, positions, y),
    )
    default_tiles(problem)  # refuses what UB cannot hold
    return problem


check_supported = support_check(ROPE, problem_of)
