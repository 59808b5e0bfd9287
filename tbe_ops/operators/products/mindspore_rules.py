"""GELU+MatMul's gradients, from MindSpore's own operators in float32."""

import math
from typing import Any

from mindspore import Tensor, ops

from tbe_ops.operators.mindspore_support import Backward, Tensors, as_rows, like, sum_over, wide

_TANH_SCALE = math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715
_SQRT_HALF = math.sqrt(0.5)
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)
_GELU_FLAT = 20.0  # beyond it the slope is 0 or 1, and a cube could overflow


def _gelu_and_slope(x: Tensor, approximate: str) -> tuple[Tensor, Tensor]:
    near = ops.minimum(ops.maximum(x, -_GELU_FLAT), _GELU_FLAT)
    square = near * near
    if approximate == "tanh":
        inner = 2 * _TANH_SCALE * near * (1 + _TANH_CUBIC * square)
        share = ops.sigmoid(inner)
        density = share * (1 - share) * (2 * _TANH_SCALE) * (1 + 3 * _TANH_CUBIC * square)
    else:
        share = 0.5 * ops.erfc(near * -_SQRT_HALF)
        density = ops.exp(-0.5 * square) * _NORMAL_PEAK
    return x * share, share + near * density


def gradients(name: str, approximate: str, transpose_w: bool, out_dtype: str) -> Backward:
    def backward(inputs: Tensors, dout: Any) -> Tensors:
        x, w, dy = inputs[0], inputs[1], as_rows(dout)
        gelu, slope = _gelu_and_slope(as_rows(x), approximate)
        dx = like(ops.reshape(ops.MatMul(False, not transpose_w)(dy, wide(w)) * slope, x.shape), x)
        over_rows = ops.MatMul(True, False)
        dw = like(over_rows(dy, gelu) if transpose_w else over_rows(gelu, dy), w)
        if len(inputs) == 2:
            return dx, dw
        return dx, dw, like(sum_over(dy, (0,)), inputs[2])

    return backward
