"""Which arguments a norm can be built for on the current chip, and which formats to offer CANN."""

from __future__ import annotations

import json
from typing import Any, NamedTuple, Sequence

from ..common.checks import PLAIN_FORMATS, TensorInfo, TensorInfos, declared_sizes, has_dtype
from ..common.declaration import Declaration
from ..common.entry import Function, as_cann_calls_it, support_check
from ..common.errors import UnsupportedError
from ..common.shapes import UNKNOWN, may_equal
from .placement import BLOCKED_FORMATS, IMAGE_FORMATS, LANES, axis_sources, parameter_shape, placement_of, storage_shape

MAX_RANK = 8  # of the storage shape, in CANN's norm tiling


class NormOperands(NamedTuple):
    """A norm's tensors by name."""

    declaration: Declaration
    inputs: dict[str, TensorInfo]  # x, and the residual
    parameters: TensorInfos  # gamma and beta
    outputs: dict[str, TensorInfo]

    @classmethod
    def of(cls, declaration: Declaration, tensors: Sequence[Any]) -> NormOperands:
        named = {tensor.name: given for tensor, given in zip(declaration.tensors, tensors)}
        return cls(
            declaration,
            {each.name: named[each.name] for each in declaration.inputs if not each.optional},
            {each.name: named[each.name] for each in declaration.inputs if each.optional},
            {each.name: named[each.name] for each in declaration.outputs},
        )

    @property
    def given_parameters(self) -> dict[str, TensorInfo]:
        return {name: tensor for name, tensor in self.parameters.items() if tensor is not None}


def norm_support_check(declaration: Declaration) -> Function:
    def check(*arguments: Any) -> None:
        *tensors, axes, _epsilon = arguments
        checked_x(NormOperands.of(declaration, tensors), axes)

    return support_check(declaration, check)


def format_selector(declaration: Declaration) -> Function:
    """`op_select_format`: as JSON, the combinations in op info that suit these shapes and this chip."""

    def select(*arguments: Any) -> str:
        *tensors, axes, _epsilon = arguments
        operands = NormOperands.of(declaration, tensors)
        original = operands.inputs["x"]["ori_format"]
        formats = [("ND", "ND")]  # for x, and for gamma and beta
        if original in IMAGE_FORMATS:
            formats.append((original, "ND"))
        for blocked in BLOCKED_FORMATS:
            # ND comes first for gamma and beta, as it saves converting them.
            formats += [pair for pair in ((blocked, "ND"), (blocked, blocked)) if _fits(operands, axes, *pair)][:1]
        offered = [
            combination
            for combination in declaration.combinations()
            if (combination["x"][1], combination["gamma"][1]) in formats and has_dtype(combination["x"][0])
        ]
        return json.dumps(declaration.tensor_groups(offered))

    return as_cann_calls_it(declaration, select)


def _fits(operands: NormOperands, axes: Sequence[int], x_format: str, parameter_format: str) -> bool:
    def convert(tensors: dict[str, TensorInfo], new_format: str) -> dict[str, TensorInfo]:
        moved = {name: {**tensor, "format": new_format} for name, tensor in tensors.items()}
        return {name: {**tensor, "shape": storage_shape(tensor)} for name, tensor in moved.items()}

    try:
        inputs, parameters = convert(operands.inputs, x_format), convert(operands.given_parameters, parameter_format)
        checked_x(NormOperands(operands.declaration, inputs, parameters, {}), axes)
    except UnsupportedError:
        return False
    return True


def checked_x(operands: NormOperands, axes: Sequence[int]) -> TensorInfo:
    """x, with the lengths that only gamma or beta knows filled in. Raises UnsupportedError for what cannot be built."""
    x = operands.inputs["x"]
    sizes = declared_sizes(operands.declaration, {**operands.inputs, **operands.parameters}, {"axes": axes})
    shape, axes = list(x["ori_shape"]), list(sizes.attributes["axes"])
    if 0 in sizes.shape("x"):
        raise UnsupportedError(f"x {list(sizes.shape('x'))} is empty, and CANN cannot tile that")
    if len(x["shape"]) > MAX_RANK:
        raise UnsupportedError(f"x is stored in {len(x['shape'])} dimensions, but CANN takes at most {MAX_RANK}")
    if not may_equal(x["shape"], storage_shape(x)):
        raise UnsupportedError(f"x {shape} in {x['format']} must be stored as {storage_shape(x)}, got {x['shape']}")
    for name, tensor in {**operands.inputs, **operands.outputs}.items():
        if not may_equal(tensor["ori_shape"], shape) or axis_sources(tensor) != axis_sources(x):
            raise UnsupportedError(f"{name} is {_describe(tensor)}, but must be like x, {_describe(x)}")

    x = {**x, "ori_shape": [sizes.shape("x")[axis] if axis in axes else length for axis, length in enumerate(shape)]}
    x["shape"] = storage_shape(x)
    _check_known_padding(x)
    for name, parameter in operands.given_parameters.items():
        _check_parameter_format(name, parameter, x, axes)
    return x


def _check_known_padding(x: TensorInfo) -> None:
    """CANN's tiling hands a kernel storage dimensions only, so the masks must be constants."""
    shape = x["ori_shape"]
    last_stored = axis_sources(x)[-1]
    if x["format"] in BLOCKED_FORMATS and shape[last_stored] == UNKNOWN:
        raise UnsupportedError(f"axis {last_stored} of x {shape} is padded in {x['format']}, so it must be known")


def _check_parameter_format(name: str, parameter: TensorInfo, x: TensorInfo, axes: list[int]) -> None:
    """The kernel reads gamma and beta in the order of x's storage, so their memory must already be in that order."""
    sources = axis_sources(x)
    blocked_axes = {source for source in sources if sources.count(source) > 1}
    if parameter["format"] in PLAIN_FORMATS and len(parameter["ori_shape"]) == len(sources) == len(x["ori_shape"]):
        fits = [source for source in axis_sources(parameter) if source in axes] == [s for s in sources if s in axes]
    elif parameter["format"] in PLAIN_FORMATS:
        order = [source for source in sources if source in axes]
        # Padding on the outermost axis only lies beyond the end; on any other it would shift what follows.
        fits = (
            order == sorted(order)
            and axis_sources(parameter) == sorted(axis_sources(parameter))
            and all(x["ori_shape"][axis] % LANES == 0 for axis in blocked_axes.intersection(axes[1:]))
        )
    else:
        view = parameter_shape(x["shape"], placement_of(x, axes))
        fits = (
            parameter["format"] == x["format"]
            and blocked_axes.issubset(axes)
            and (x["format"] != "NC1HWC0" or len(axes) == 1 or parameter["ori_format"] == x["ori_format"])
            and _without_ones(parameter["shape"]) == _without_ones(view)
        )
    if not fits:
        other_way = "give it x's format and rank, or " if blocked_axes.issubset(axes) else ""
        raise UnsupportedError(
            f"{name}, {_describe(parameter)}, is not stored in the order of axes {axes} of x, {_describe(x)}; "
            f"{other_way}give both in ND"
        )


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [length for length in shape if length != 1]


def _describe(tensor: TensorInfo) -> str:
    return f"{list(tensor['ori_shape'])} in {tensor['format']}"
