"""Matching a launch's values with a program's arguments."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tbe_ops.core.errors import ArgumentError
from tbe_ops.emulator.tbe.tik.arithmetic import DTYPES, NAMES
from tbe_ops.emulator.tbe.tik.program import Buffer, ScalarArgument, TikProgram


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def bind(
    program: TikProgram, inputs: Sequence[Any], flowtable: Sequence[Any] | np.ndarray | None
) -> tuple[dict[Buffer, np.ndarray], dict[str, Any]]:
    """The bytes of each tensor given, and the value of each InputScalar by name. An input of None is left out."""
    table = [] if flowtable is None else list(flowtable)
    if table and len(program.flowtable) == 1 and isinstance(tensor := program.flowtable[0], Buffer):
        table = [np.array(table, DTYPES[tensor.dtype])]
    tensors, scalars = {}, {}
    for role, arguments, values in ("inputs", program.inputs, inputs), ("flowtable entries", program.flowtable, table):
        if len(values) != len(arguments):
            names = ", ".join(argument.name for argument in arguments)
            raise ArgumentError(f"kernel {program.name} takes {len(arguments)} {role} ({names}), got {len(values)}")
        for argument, value in zip(arguments, values, strict=True):
            if isinstance(argument, ScalarArgument):
                scalars[argument.name] = NAMES[argument.dtype](np.asarray(value).item())
            elif value is not None:
                if getattr(value, "dtype", None) != DTYPES[argument.dtype]:
                    given = getattr(value, "dtype", type(value).__name__)
                    raise ArgumentError(
                        f"kernel {program.name} takes {argument.name} as an array of {argument.dtype}, got {given}"
                    )
                tensors[argument] = as_bytes(value)
    return tensors, scalars
