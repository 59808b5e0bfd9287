"""What RoPE checks beyond its declaration: the CPU's limit, and the values of the positions."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tbe_ops.core.binding import Arrays, Binding, bind_declared, check_plain
from tbe_ops.core.declarations import Declaration
from tbe_ops.core.errors import ArgumentError

MAX_HEAD_SIZE = 4096  # a kernel unrolls a head, and keeps it in one core's buffer


def bind(declaration: Declaration, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Binding:
    x, cos, sin, positions = inputs
    check_plain(x=x, cos=cos, sin=sin, positions=positions)
    if x and x.shape and x.shape[-1] > MAX_HEAD_SIZE:
        raise ArgumentError(f"x has shape {x.shape}; the limit on the head size is {MAX_HEAD_SIZE}")
    return replace(
        bind_declared(declaration, inputs, attributes),
        rows=x.shape[0] * x.shape[attributes["layout"].index("S")],
        prepare=functools.partial(_check_positions, cos.shape) if positions else None,
    )


def _check_positions(table: tuple[int, ...], inputs: Arrays) -> Arrays:
    positions = inputs[-1]
    if positions.size:
        # Read as unsigned, a negative position is a huge one, so one pass finds both faults.
        worst = positions.flat[positions.view(f"u{positions.itemsize}").argmax()]
        if not 0 <= worst < table[0]:
            raise ArgumentError(
                f"positions holds {worst}; cos has shape {table}, so they must be from 0 to {table[0] - 1}"
            )
    return inputs
