"""A weight in FRACTAL_NZ, or in column-major order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tbe_ops.core.binding import Binding, bind_declared, check_plain
from tbe_ops.core.declarations import Declaration
from tbe_ops.core.kernel_spec import TensorSpec


def bind(declaration: Declaration, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Binding:
    x, w, bias = inputs
    check_plain(x=x, bias=bias)
    binding = bind_declared(declaration, inputs, attributes)
    if not w.is_blocked:
        return binding

    # A fractal weight's storage does not tell N, so there N is part of the kernel.
    def with_columns(spec: Any) -> Any:
        return spec and replace(spec, shape=(*spec.shape[:-1], binding.view.sizes["N"]))

    view, (strips, fractals, *sides) = binding.view, w.storage_shape
    fractal = TensorSpec(w.dtype, ("strips", "fractals", *sides), w.format)
    view = replace(
        view,
        inputs=(view.inputs[0], fractal, with_columns(view.inputs[2])),
        outputs=(with_columns(view.outputs[0]),),
        sizes={**view.sizes, "strips": strips, "fractals": fractals},
    )
    return replace(binding, view=view)


def without_copies(inputs: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The usual `linear.weight.T` is read where it lies. If it does not fit x, the error speaks of w as given."""
    w = inputs[1]
    if type(w) is np.ndarray and w.flags.fnc and w.ndim == 2:
        (x, _, bias), (approximate, transpose_w, out_dtype) = inputs, options
        if transpose_w is False and tuple(getattr(x, "shape", ()))[-1:] == w.shape[:1]:
            return (x, w.T, bias), (approximate, True, out_dtype)
    return inputs, options
