import math
from typing import Any

import numpy as np

from tbe_ops.backends.dispatch import DEFAULT_SOC, Dispatcher
from tbe_ops.core.arrays import float_dtype
from tbe_ops.core.binding import Binding, KernelView, Layout, check_dtypes, check_plain, choice, flag
from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.kernel_spec import TensorSpec
from tbe_ops.core.op_schema import OpSchema


def gelu_matmul(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    approximate: str = "tanh",
    transpose_w: bool = False,
    out_dtype: Any = None,
    out: Any = None,
    backend: str = "cpu",
    soc: str = DEFAULT_SOC,
) -> Any:
    """GELU(x) · w + bias. GELU is computed in float32 and rounded to x's dtype; the product accumulates in float32.

    x is [..., K]. w is [K, N], or [N, K] with `transpose_w`, as an array or in FRACTAL_NZ. `approximate` is "tanh" or
    "none" (erf). `out_dtype` is x's dtype or float32.
    """
    if type(w) is np.ndarray and w.flags.fnc and w.ndim == 2 and transpose_w is False and _fits(x, w):
        w, transpose_w = w.T, True  # the usual `linear.weight.T` needs no copy
    return DISPATCHER.call((x, w, bias), (approximate, transpose_w, out_dtype), out, backend, soc)[0]


def _fits(x: Any, w: np.ndarray) -> bool:
    """If not, the error should speak of w as it was given."""
    return tuple(getattr(x, "shape", ()))[-1:] == w.shape[:1]


def _bind(
    schema: OpSchema, x: Layout, w: Layout, bias: Layout | None, approximate: str, transpose_w: bool, out_dtype: Any
) -> Binding:
    dtype = x.dtype if out_dtype is None else float_dtype(out_dtype, "out_dtype").name
    check_dtypes(schema, (x, w, bias), dtype)
    check_plain(x=x, bias=bias)
    transposed = flag("transpose_w", transpose_w)
    if not x.shape:
        raise ArgumentError("x has shape (); it must be [..., K]")
    *batch, k = x.shape
    if len(w.shape) != 2 or w.shape[transposed] != k:
        expected = f"[N, {k}] with transpose_w" if transposed else f"[{k}, N], or [N, {k}] with transpose_w"
        raise ArgumentError(f"w has shape {w.shape}; for x of shape {x.shape} it must be {expected}")
    n = w.shape[not transposed]
    if bias and bias.shape != (n,):
        raise ArgumentError(f"bias has shape {bias.shape}; for w of shape {w.shape} it must be ({n},)")

    # A fractal weight's storage does not tell N, so there N is part of the kernel.
    columns = n if w.is_blocked else "n"
    if w.is_blocked:
        w_spec = TensorSpec(w.dtype, ("w0", "w1", *w.storage_shape[2:]), w.format)
    else:
        w_spec = TensorSpec(w.dtype, ("n", "k") if transposed else ("k", "n"))
    rows = math.prod(batch)
    return Binding(
        outputs=(Layout(dtype, (*batch, n)),),
        attributes={
            "approximate": choice(schema, "approximate", approximate),
            "transpose_w": transposed,
            "out_dtype": "same" if dtype == x.dtype else dtype,
        },
        rows=rows,
        open_axes=(range(len(batch)), (), ()),
        view=KernelView(
            inputs=(TensorSpec(x.dtype, ("m", "k")), w_spec, TensorSpec(bias.dtype, (columns,)) if bias else None),
            outputs=(TensorSpec(dtype, ("m", columns)),),
            sizes={"m": rows, "k": k, "n": n, "w0": w.storage_shape[0], "w1": w.storage_shape[1]},
            factors={"m": [(0, axis) for axis in range(len(batch))]},
        ),
    )


DISPATCHER = Dispatcher("fused_gelu_matmul", _bind, works_in_place=False)
