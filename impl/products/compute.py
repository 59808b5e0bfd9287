"""What the computes of the products share: rounding, the gate, and the product of a left factor with w."""

from __future__ import annotations

from typing import Any

from tbe import dsl, tvm

from ..common.checks import TensorInfo
from .gelu import activate
from .tiling import SIDE


def rounded(tensor: tvm.Tensor, dtype: str) -> tvm.Tensor:
    return dsl.round(tensor, dtype) if dtype == "bfloat16" else dsl.cast_to(tensor, dtype)


def gated(gate: tvm.Tensor, up: tvm.Tensor, activation: str) -> tvm.Tensor:
    activated = activate(dsl.cast_to(gate, "float32"), activation)
    return rounded(dsl.vmul(activated, dsl.cast_to(up, "float32")), gate.dtype)


def product(
    left: tvm.Tensor, w: tvm.Tensor, bias: tvm.Tensor | None, y: TensorInfo, transpose_w: bool, out_dtype: str
) -> tvm.Tensor:
    """left · w + bias, for a left factor of shape [M, K]."""
    rows, depth = left.shape
    is_fractal = len(w.shape) == 4  # [columns / 16, rows / 16, 16, 16]
    columns = y["shape"][-1] if is_fractal else w.shape[0 if transpose_w else 1]

    def weight(k: Any, n: Any) -> Any:
        row, column = (n, k) if transpose_w else (k, n)
        if is_fractal:
            return w[column // SIDE, row // SIDE, row % SIDE, column % SIDE]
        return w[row, column]

    k = tvm.reduce_axis((0, depth), name="k")
    total = tvm.compute(
        (rows, columns),
        lambda m, n: tvm.sum(left[m, k].astype("float32") * weight(k, n).astype("float32"), axis=k),
        name="product",
    )
    if bias is not None:
        total = dsl.vadd(total, dsl.broadcast(dsl.cast_to(bias, "float32"), total.shape))
    return rounded(total, left.dtype if out_dtype == "same" else out_dtype)
