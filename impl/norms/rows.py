"""Which norms are rows that the TIK kernel takes, and what it is built for."""

from __future__ import annotations

from typing import Any, Sequence

from ..common.checks import PLAIN_FORMATS, TensorInfo
from ..common.declaration import Declaration
from ..common.entry import Function, support_check
from ..common.errors import require
from .kernel import build_kernel
from .placement import placement_of
from .support import NormOperands, checked_x
from .tiling import Problem, choose_tiles


def has_rows(x: TensorInfo, axes: Sequence[int]) -> bool:
    return x["format"] in PLAIN_FORMATS and placement_of(x, axes).reduce_axes == (len(x["shape"]) - 1,)


def build_rows(
    declaration: Declaration,
    tensors: Sequence[Any],
    axes: Sequence[int],
    epsilon: float,
    centre: bool,
    kernel_name: str,
) -> None:
    problem = problem_of(declaration, tensors, axes, epsilon, centre)
    build_kernel(problem, choose_tiles(problem), kernel_name)


def rows_support_check(declaration: Declaration) -> Function:
    def check(*arguments: Any) -> None:
        *tensors, axes, epsilon, centre = arguments
        problem_of(declaration, tensors, axes, epsilon, centre)

    return support_check(declaration, check)


def problem_of(
    declaration: Declaration, tensors: Sequence[Any], axes: Sequence[int], epsilon: float, centre: bool
) -> Problem:
    operands = NormOperands.of(declaration, tensors)
    x = checked_x(operands, axes)
    require(has_rows(x, axes), f"axes is {list(axes)}, but {declaration.op_type} takes only the last stored axis")
    dtypes = {name: tensor["dtype"] for name, tensor in operands.given_parameters.items()}
    has_residual = "residual" in operands.inputs
    return Problem(
        tuple(x["shape"]), x["dtype"], dtypes.get("gamma"), dtypes.get("beta"), has_residual, centre, epsilon
    )
