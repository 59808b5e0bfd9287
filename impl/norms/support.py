"""Which arguments a norm can be built for on the current chip, and which formats to offer CANN."""

from __future__ import annotations

import itertools
import json
import math
from typing import Mapping, NamedTuple, Sequence

from ..common.checks import PLAIN_FORMATS, UNKNOWN, TensorInfo, UnsupportedError, chip_dtypes, may_equal
from .layout import (
    BLOCKED_FORMATS,
    IMAGE_FORMATS,
    LANES,
    axis_sources,
    layout_of,
    parameter_shape,
    sorted_axes,
    storage_shape,
)

MAX_RANK = 8  # of the storage shape, in CANN's norm tiling


class Operands(NamedTuple):
    """A norm's tensors by their op info names, in CANN's order."""

    inputs: dict[str, TensorInfo]  # x, and residual in the add forms
    parameters: Mapping[str, TensorInfo | None]  # gamma, and beta in LayerNorm; None when absent
    outputs: dict[str, TensorInfo]  # y, and sum in the add forms

    @property
    def given_parameters(self) -> dict[str, TensorInfo]:
        return {name: tensor for name, tensor in self.parameters.items() if tensor is not None}


def checked_x(operands: Operands, axes: Sequence[int], epsilon: float) -> TensorInfo:
    """x, with the lengths that only gamma or beta knows filled in. Raises UnsupportedError for what cannot be built."""
    if epsilon is None or not 0 <= epsilon < math.inf:
        raise UnsupportedError(f"epsilon must be a finite number that is not negative, got {epsilon}")
    _check_dtypes(operands)
    return _checked_shapes(operands, axes)


def format_table(operands: Operands, axes: Sequence[int]) -> str:
    """The answer to `op_select_format`: the combinations in op info that suit these shapes and this chip."""
    original = operands.inputs["x"]["ori_format"]
    formats = [("ND", "ND")]  # for x, and for gamma and beta
    if original in IMAGE_FORMATS:
        formats.append((original, "ND"))
    for blocked in BLOCKED_FORMATS:
        # ND comes first for gamma and beta, as it saves converting them.
        formats += [pair for pair in ((blocked, "ND"), (blocked, blocked)) if _fits(operands, axes, *pair)][:1]

    combinations = []  # each holds a (dtype, format) for every input, then for every output
    for (x_format, parameter_format), dtype in itertools.product(formats, chip_dtypes()):
        like_x = [(dtype, x_format)]
        choices = [(choice, parameter_format) for choice in _parameter_dtypes(dtype)]
        for parameters in itertools.product(choices, repeat=len(operands.parameters)):
            combinations.append(like_x * len(operands.inputs) + list(parameters) + like_x * len(operands.outputs))

    groups = [(f"input{index}", name) for index, name in enumerate([*operands.inputs, *operands.parameters])]
    groups += [(f"output{index}", name) for index, name in enumerate(operands.outputs)]
    table = {}
    for (group, name), column in zip(groups, zip(*combinations)):
        dtype_list, format_list = (",".join(items) for items in zip(*column))
        table[group] = {"name": name, "dtype": dtype_list, "format": format_list, "unknownshape_format": format_list}
    return json.dumps(table)


def _fits(operands: Operands, axes: Sequence[int], x_format: str, parameter_format: str) -> bool:
    def convert(tensors: dict[str, TensorInfo], new_format: str) -> dict[str, TensorInfo]:
        moved = {name: {**tensor, "format": new_format} for name, tensor in tensors.items()}
        return {name: {**tensor, "shape": storage_shape(tensor)} for name, tensor in moved.items()}

    try:
        parameters = convert(operands.given_parameters, parameter_format)
        _checked_shapes(Operands(convert(operands.inputs, x_format), parameters, {}), axes)
    except UnsupportedError:
        return False
    return True


def _parameter_dtypes(x_dtype: str) -> tuple[str, ...]:
    return ("float32",) if x_dtype == "float32" else (x_dtype, "float32")


def _check_dtypes(operands: Operands) -> None:
    x_dtype = operands.inputs["x"]["dtype"]
    if x_dtype not in chip_dtypes():
        raise UnsupportedError(f"x is {x_dtype}, but this chip takes {', '.join(chip_dtypes())}")
    for name, tensor in {**operands.inputs, **operands.given_parameters, **operands.outputs}.items():
        allowed = _parameter_dtypes(x_dtype) if name in operands.parameters else (x_dtype,)
        if tensor["dtype"] not in allowed:
            raise UnsupportedError(
                f"{name} is {tensor['dtype']}, but with {x_dtype} x it must be {' or '.join(allowed)}"
            )


def _checked_shapes(operands: Operands, axes: Sequence[int]) -> TensorInfo:
    x = operands.inputs["x"]
    shape = list(x["ori_shape"])
    if shape == [-2]:
        raise UnsupportedError("x's rank must be known")
    if 0 in shape:
        raise UnsupportedError(f"x {shape} is empty, and CANN cannot tile that")
    if len(x["shape"]) > MAX_RANK:
        raise UnsupportedError(f"x is stored in {len(x['shape'])} dimensions, but CANN takes at most {MAX_RANK}")
    if not may_equal(x["shape"], storage_shape(x)):
        raise UnsupportedError(f"x {shape} in {x['format']} must be stored as {storage_shape(x)}, got {x['shape']}")
    for name, tensor in {**operands.inputs, **operands.outputs}.items():
        if not may_equal(tensor["ori_shape"], shape) or axis_sources(tensor) != axis_sources(x):
            raise UnsupportedError(f"{name} is {_describe(tensor)}, but must be like x, {_describe(x)}")

    axes = sorted_axes(axes, len(shape))
    for name, parameter in operands.given_parameters.items():
        for axis, length in zip(axes, _parameter_lengths(name, parameter, shape, axes)):
            shape[axis] = max(shape[axis], length)
    x = {**x, "ori_shape": shape}
    x["shape"] = storage_shape(x)

    _check_known_lengths(x, axes)
    for name, parameter in operands.given_parameters.items():
        _check_parameter_format(name, parameter, x, axes)
    return x


def _parameter_lengths(name: str, parameter: TensorInfo, x_shape: list[int], axes: list[int]) -> list[int]:
    """The parameter's length along each normalised axis. It has those axes only, or x's rank with 1 elsewhere."""
    shape, wanted = list(parameter["ori_shape"]), [x_shape[axis] for axis in axes]
    lengths = shape
    if len(shape) == len(x_shape) and all(length == 1 for axis, length in enumerate(shape) if axis not in axes):
        lengths = [shape[axis] for axis in axes]
    if 0 in lengths or shape == [-2] or not may_equal(lengths, wanted):
        raise UnsupportedError(f"{name} has shape {shape}, but axes {axes} of x {x_shape} need {wanted}")
    return lengths


def _check_known_lengths(x: TensorInfo, axes: list[int]) -> None:
    """CANN's tiling hands a kernel storage dimensions only, so 1 / length and the masks must be constants."""
    shape = x["ori_shape"]
    for axis in axes:
        if shape[axis] == UNKNOWN:
            raise UnsupportedError(f"axis {axis} of x {shape} is normalised, so x or gamma must give its length")
    last_stored = axis_sources(x)[-1]
    if x["format"] in BLOCKED_FORMATS and shape[last_stored] == UNKNOWN:
        raise UnsupportedError(f"axis {last_stored} of x {shape} is padded in {x['format']}, so it must be known")


def _check_parameter_format(name: str, parameter: TensorInfo, x: TensorInfo, axes: list[int]) -> None:
    """The kernel reads gamma and beta in the order of x's storage, so their memory must already be in that order."""
    sources = axis_sources(x)
    blocked_axes = {source for source in sources if sources.count(source) > 1}
    if parameter["format"] in PLAIN_FORMATS:
        order = [source for source in sources if source in axes]
        # Padding on the outermost axis only lies beyond the end; on any other it would shift what follows.
        fits = (
            order == sorted(order)
            and axis_sources(parameter) == sorted(axis_sources(parameter))
            and all(x["ori_shape"][axis] % LANES == 0 for axis in blocked_axes.intersection(axes[1:]))
        )
    else:
        view = parameter_shape(x["shape"], layout_of(x, axes))
        fits = (
            parameter["format"] == x["format"]
            and blocked_axes.issubset(axes)
            and (x["format"] != "NC1HWC0" or len(axes) == 1 or parameter["ori_format"] == x["ori_format"])
            and _without_ones(parameter["shape"]) == _without_ones(view)
        )
    if not fits:
        raise UnsupportedError(
            f"{name}, {_describe(parameter)}, is not stored in the order of axes {axes} of x, {_describe(x)}; "
            f"give it x's format and rank, or give both in ND"
        )


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [length for length in shape if length != 1]


def _describe(tensor: TensorInfo) -> str:
    return f"{list(tensor['ori_shape'])} in {tensor['format']}"
