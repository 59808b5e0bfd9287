"""A weight in FRACTAL_NZ, packed, or in column-major order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tbe_ops.core.binding import Binding, bind_declared, check_plain
from tbe_ops.core.declarations import Declaration
from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.kernel_spec import TensorSpec
from tbe_ops.operators.products.packing import PackedWeight


def bind(declaration: Declaration, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Binding:
    given = {each.name: layout for each, layout in zip(declaration.inputs, inputs, strict=True)}
    w = given.pop("w", None)
    check_plain(**given)
    binding = bind_declared(declaration, inputs, attributes)
    if w is None or not w.is_blocked:
        return binding

    # A fractal weight's storage does not tell N, so there N is part of the kernel.
    def with_columns(spec: Any) -> Any:
        return spec and replace(spec, shape=(*spec.shape[:-1], binding.view.sizes["N"]))

    view, (strips, fractals, *sides) = binding.view, w.storage_shape
    fractal = TensorSpec(w.dtype, ("strips", "fractals", *sides), w.format)
    view = replace(
        view,
        inputs=(*view.inputs[:-2], fractal, with_columns(view.inputs[-1])),
        outputs=(with_columns(view.outputs[0]),),
        sizes={**view.sizes, "strips": strips, "fractals": fractals},
    )
    return replace(binding, view=view)


def without_copies(inputs: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The usual `linear.weight.T` is read where it lies. If it does not fit x, the error speaks of w as given."""
    w = inputs[-2] if len(options) == 3 else None  # a product has three options, and its inputs end in w and bias
    if type(w) is np.ndarray and w.flags.fnc and w.ndim == 2:
        activation, transpose_w, out_dtype = options
        if transpose_w is False and tuple(getattr(inputs[0], "shape", ()))[-1:] == w.shape[:1]:
            return (*inputs[:-2], w.T, inputs[-1]), (activation, True, out_dtype)
    elif type(w) is PackedWeight:
        activation, transpose_w, out_dtype = options
        if transpose_w is True or transpose_w is np.True_:
            if not w.was_transposed:
                raise ArgumentError("transpose_w is True, but w was packed without it; pass it to pack_weight too")
            return inputs, (activation, False, out_dtype)  # packing has transposed it
    return inputs, options
