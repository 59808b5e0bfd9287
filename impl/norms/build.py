"""From CANN's tensor descriptions to a kernel: in TIK for known rows, and otherwise through the DSL."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from tbe import dsl, tvm
from tbe.common.context import get_context
from tbe.common.utils import shape_util

from ..common.checks import TensorInfo
from ..common.declaration import Declaration
from ..common.shapes import UNKNOWN
from ..declarations.norms import ADD_ROW_NORM, ROW_NORM
from .placement import Placement, parameter_shape, placement_of
from .rows import build_rows, has_rows
from .support import NormOperands, checked_x


def build_norm(
    declaration: Declaration,
    compute: Callable[..., Any],
    tensors: Sequence[Any],
    axes: Sequence[int],
    epsilon: float,
    kernel_name: str,
) -> None:
    """The DSL builds one binary with a kernel for each way in which CANN may merge and tile the shape."""
    operands = NormOperands.of(declaration, tensors)
    x = checked_x(operands, axes)
    context = get_context()
    # A dynamic binary is tiled on the host. For these types CANN's automatic tiling does that, and it needs the DSL.
    is_static = UNKNOWN not in operands.inputs["x"]["shape"] and not (context and context.get_op_mode() == "dynamic")
    if is_static and has_rows(x, axes):
        centre = {**ROW_NORM.form_of, **ADD_ROW_NORM.form_of}[declaration.name]["centre"]
        build_rows(declaration, tensors, axes, epsilon, centre, kernel_name)
        return

    placement = placement_of(x, axes)
    inputs = {**operands.inputs, **operands.given_parameters}  # an absent input is no kernel argument

    schedules, tensor_lists = [], []
    for case_inputs, merged_placement in _classify(operands, x, placement):
        with dsl.compute():
            shapes = shape_util.variable_shape(case_inputs, op_mode="norm")
            placeholders = {
                name: tvm.placeholder(shape, dtype=tensor["dtype"], name=name)
                for (name, tensor), shape in zip(inputs.items(), shapes)
            }
            results = compute(
                *(placeholders.get(name) for name in [*operands.inputs, *operands.parameters]),
                *({**tensor, "merged_placement": merged_placement} for tensor in operands.outputs.values()),
                axes,
                epsilon,
                kernel_name,
            )
            outputs = results if isinstance(results, list) else [results]
            tensor_lists.append([*placeholders.values(), *outputs])
        with tvm.target.cce():
            schedules.append(dsl.auto_schedule(outputs))
    dsl.build(schedules, {"name": kernel_name, "tensor_list": tensor_lists})


def _classify(operands: NormOperands, x: TensorInfo, placement: Placement) -> list[tuple[list[TensorInfo], Placement]]:
    """CANN's cases: the inputs with neighbouring axes merged, and the placement renumbered to match."""
    inputs = [_reshaped(tensor, x["shape"]) for tensor in operands.inputs.values()]
    view = parameter_shape(x["shape"], placement)
    parameters = [_reshaped(tensor, view) for tensor in operands.given_parameters.values()]

    options: dict[str, Any] = {}
    if parameters:
        # Given the broadcast axes, tiling does not look for them in gamma's shape, so gamma can be viewed freely.
        indices = list(range(len(inputs), len(inputs) + len(parameters)))
        broadcast_axes = [axis for axis in range(len(view)) if axis not in placement.reduce_axes]
        options["input_shape_type"] = [0] * len(inputs) + [1] * len(parameters)
        options["same_input_shape_group"] = [indices]
        options["compile_broadcast_axes"] = dict.fromkeys(indices, broadcast_axes)
    if placement.paddings:
        options["disable_fuse_axes"] = placement.padded_axes

    cases = dsl.classify([*inputs, *parameters, list(placement.reduce_axes)], "norm", options)
    # classify has replaced disable_fuse_axes with one renumbered list per case.
    padded_axes = options.get("disable_fuse_axes", [[]] * len(cases))
    return [(case[:-1], placement.after_merging(case[-1], padded)) for case, padded in zip(cases, padded_axes)]


def _reshaped(tensor: TensorInfo, shape: Sequence[int]) -> TensorInfo:
    """`tensor` with the storage `shape`. An unknown dimension keeps its range, from which CANN prunes kernels."""
    given = tensor.get("range") or [(1, None)] * len(shape)
    ranges = [given[axis] if length == UNKNOWN else (length, length) for axis, length in enumerate(shape)]
    return {**tensor, "shape": list(shape), "range": ranges}
