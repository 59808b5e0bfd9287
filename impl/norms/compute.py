"""The arithmetic of the norms. Everything between the inputs and the rounding of a result is float32.

Tensors have their storage shapes, with gamma and beta 1 on the axes that are not normalised.
"""

from __future__ import annotations

import math
from typing import Any, Sequence

from tbe import dsl, tvm
from tbe.common.utils import shape_util

from ..common.shapes import UNKNOWN
from ..declarations.norms import PART_ROWS
from .placement import LANES, Padding, Placement, block_count

Tensor = Any  # tvm.Tensor


def norm(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, placement: Placement, epsilon: float, centre: bool
) -> Tensor:
    """y = c / sqrt(mean(c * c) + epsilon) * gamma + beta, where c is x - mean with `centre` (LayerNorm), or else x."""
    values = _zero_padding(_widen(x), placement.row_paddings)
    return _scale(_centre(values, placement) if centre else values, gamma, beta, placement, epsilon, x.dtype)


def add_norm(
    x: Tensor,
    residual: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    placement: Placement,
    epsilon: float,
    centre: bool,
) -> list[Tensor]:
    """The norm of the unrounded x + residual, and that sum."""
    total = _add(x, residual, placement)
    y = _scale(_centre(total, placement) if centre else total, gamma, beta, placement, epsilon, x.dtype)
    return [y, _sum_output(total, x.dtype)]


def norm_gradients(
    dy: Tensor,
    x: Tensor,
    gamma: Tensor,
    dsum: Tensor | None,
    epsilon: float,
    centre: bool,
    wanted_sums: Sequence[bool],
    parts: int,
) -> list[Tensor]:
    """dx, dgamma and dbeta of a matrix's rows. With u the normalised x, and g = dy · gamma:

    dx = (g − u · mean(g · u) − mean(g)) / rms, where only `centre` has the last term.
    """

    def mean(values: Tensor) -> Tensor:
        return dsl.reduce_mean(values, [1], keepdims=True)

    def spread(values: Tensor) -> Tensor:
        return dsl.broadcast(values, x.shape)

    values, upstream = _widen(x), _widen(dy)
    g = dsl.vmul(upstream, spread(_widen(gamma)))
    if centre:
        values = dsl.vsub(values, spread(mean(values)))
    variance, covariance = mean(dsl.vmul(values, values)), mean(dsl.vmul(g, values))
    if centre:
        # What float32 missed of a large mean. It is small enough to come off the sums afterwards, which saves a sweep.
        rest, shift = mean(values), mean(g)
        variance = dsl.vmaxs(dsl.vsub(variance, dsl.vmul(rest, rest)), 0.0)
        covariance = dsl.vsub(covariance, dsl.vmul(rest, shift))
        values = dsl.vsub(values, spread(rest))
    scale = _inverse_root(variance, epsilon)
    unit = dsl.vmul(values, spread(scale))
    dx = dsl.vadd(dsl.vmul(unit, spread(dsl.vmuls(dsl.vmul(covariance, scale), -1.0))), g)
    dx = dsl.vmul(dsl.vsub(dx, spread(shift)) if centre else dx, spread(scale))
    zero = dsl.broadcast(tvm.const(0, "float32"), [1, 1])
    terms = zip((dsl.vmul(upstream, unit), upstream), wanted_sums)
    sums = [_sum_in_parts(each, parts) if is_wanted else zero for each, is_wanted in terms]
    return [_round(dx if dsum is None else dsl.vadd(dx, _widen(dsum)), x.dtype), *sums]


def _sum_in_parts(terms: Tensor, parts: int) -> Tensor:
    if parts == 1:
        return dsl.reduce_sum(terms, [0], keepdims=True)
    rows, width = terms.shape
    length = (rows + parts * PART_ROWS - 1) // (parts * PART_ROWS) * PART_ROWS
    k = tvm.reduce_axis((0, length), name="k")

    def total(part: Any, column: Any) -> Any:
        row = part * length + k
        return tvm.sum(tvm.select(row < rows, terms[tvm.min(row, rows - 1), column], tvm.const(0, "float32")), axis=k)

    return tvm.compute((parts, width), total, name="sum_in_parts")


def _add(x: Tensor, residual: Tensor, placement: Placement) -> Tensor:
    return _zero_padding(dsl.vadd(_widen(x), _widen(residual)), placement.paddings)


def _sum_output(total: Tensor, dtype: str) -> Tensor:
    """A node of its own, since CANN's schedule for long rows fails on an output that also feeds a reduction."""
    return dsl.vmuls(total, tvm.const(1, "float32")) if dtype == "float32" else _round(total, dtype)


def _centre(values: Tensor, placement: Placement) -> Tensor:
    """Subtract each row's mean. The rows' padding is zero before and after."""
    # A float32 sum misses a large mean on a wide row, and the second pass takes off what the first left.
    # Adding the two means first would round that correction away.
    for _ in range(2):
        mean = _broadcast(_row_mean(values, placement), values.shape)
        values = _zero_padding(dsl.vsub(values, mean), placement.row_paddings)
    return values


def _scale(
    values: Tensor, gamma: Tensor | None, beta: Tensor | None, placement: Placement, epsilon: float, dtype: str
) -> Tensor:
    """Divide each row by its root mean square, apply gamma and beta, and round to `dtype`."""
    inverse_rms = _inverse_root(_row_mean(dsl.vmul(values, values), placement), epsilon)
    y = dsl.vmul(values, _broadcast(inverse_rms, values.shape))
    if gamma is not None:
        y = dsl.vmul(y, _broadcast(_widen(gamma), values.shape))
    if beta is not None:
        y = dsl.vadd(y, _broadcast(_widen(beta), values.shape))
    return _round(_zero_padding(y, placement.paddings), dtype)  # in this order: set_value has no bfloat16


def _inverse_root(mean_square: Tensor, epsilon: float) -> Tensor:
    """vrsqrt and vrec are approximations; one true division per row costs next to nothing."""
    rms = dsl.vsqrt(dsl.vadds(mean_square, epsilon))
    return dsl.vdiv(dsl.broadcast(tvm.const(1, "float32"), rms.shape), rms)


def _row_mean(values: Tensor, placement: Placement) -> Tensor:
    """The mean of each row's real elements, given that its padding is zero."""
    axes = list(placement.reduce_axes)
    if placement.row_length != UNKNOWN:
        return dsl.vmuls(dsl.reduce_sum(values, axes, keepdims=True), tvm.const(1 / placement.row_length, "float32"))
    mean = dsl.reduce_mean(values, axes, keepdims=True)
    if not placement.row_paddings:
        return mean
    # reduce_mean has counted the padding.
    stored_per_real = math.prod(block_count(length) * LANES / length for _, _, length in placement.row_paddings)
    return dsl.vmuls(mean, tvm.const(stored_per_real, "float32"))


def _zero_padding(values: Tensor, paddings: Sequence[Padding]) -> Tensor:
    """Overwrite the padding, which may hold NaN. CANN does this in place, so never read `values` afterwards."""
    for padding in paddings:
        values = _zero_last_lanes(values, padding)
    return values


def _zero_last_lanes(values: Tensor, padding: Padding) -> Tensor:
    last_block, real_lanes = divmod(padding.length, LANES)

    def is_padding(*index: Any) -> Any:
        return tvm.all(index[padding.block_axis] >= last_block, index[padding.lane_axis] >= real_lanes)

    return dsl.set_value(values, is_padding, tvm.const(0, "float32"))


def _broadcast(tensor: Tensor, shape: Sequence[Any]) -> Tensor:
    source, target = shape_util.shape_to_list(tensor.shape), shape_util.shape_to_list(shape)
    stretched = [_is_one(old) and not _is_one(new) for old, new in zip(source, target)]
    # Filling the last axis and copying along an outer one are different instructions, so take them in turn.
    if stretched[-1] and any(stretched[:-1]) and not stretched[-2]:
        tensor = dsl.broadcast(tensor, [*source[:-1], target[-1]])
    return dsl.broadcast(tensor, shape)


def _is_one(length: Any) -> bool:
    return isinstance(length, int) and length == 1


def _widen(tensor: Tensor) -> Tensor:
    return dsl.cast_to(tensor, "float32")


def _round(values: Tensor, dtype: str) -> Tensor:
    # cast_to leaves the rounding mode of bfloat16 open; round is to nearest, ties to even.
    return dsl.round(values, dtype) if dtype == "bfloat16" else dsl.cast_to(values, dtype)
