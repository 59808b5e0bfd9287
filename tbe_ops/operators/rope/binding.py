import functools
from typing import Any

import numpy as np

from tbe_ops.backends.dispatch import DEFAULT_SOC, Dispatcher
from tbe_ops.core.arrays import float_dtype
from tbe_ops.core.binding import (
    Arrays,
    Binding,
    Condition,
    Dim,
    KernelView,
    Layout,
    Relation,
    check_dtypes,
    check_plain,
    choice,
    finite,
    integer,
)
from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.kernel_spec import TensorSpec
from tbe_ops.core.op_schema import OpSchema

MAX_HEAD_SIZE = 4096  # a kernel unrolls a head, and keeps it in one core's buffer
_X, _COS, _SIN, _POSITIONS = range(4)


def rope(
    x: Any,
    cos: Any,
    sin: Any,
    *,
    mode: str = "half",
    layout: str = "BSND",
    positions: Any = None,
    rotary_dim: int | None = None,
    out: Any = None,
    backend: str = "cpu",
    soc: str = DEFAULT_SOC,
) -> Any:
    """Rotary position embedding of the first `rotary_dim` elements of each head, computed in float32.

    x is 4-D, "BSND" or "BNSD". `mode` pairs element i with i + rotary_dim / 2 ("half") or with its neighbour
    ("interleaved"). cos and sin are [length, ·] or [B, S, ·], with one value a pair or one an element. `positions`,
    [S] or [B, S], picks rows of a 2-D table.
    """
    return DISPATCHER.call((x, cos, sin, positions), (mode, layout, rotary_dim), out, backend, soc)[0]


def rope_tables(
    length: int, rotary_dim: int, *, base: float = 10000.0, dtype: Any = "float32"
) -> tuple[np.ndarray, np.ndarray]:
    """cos and sin of position · base^(−2i / rotary_dim), each [length, rotary_dim / 2], rounded from float64."""
    try:
        length, rotary_dim = integer("length", length, least=0), integer("rotary_dim", rotary_dim, least=2)
        if rotary_dim % 2:
            raise ArgumentError(f"rotary_dim is {rotary_dim}; it must be even")
        if not finite("base", base):
            raise ArgumentError("base is 0; it must be positive")
        dtype = float_dtype(dtype, "dtype")
    except ArgumentError as error:
        raise ArgumentError(f"rope_tables: {error}") from None
    angles = np.outer(np.arange(length), float(base) ** (-np.arange(0, rotary_dim, 2) / rotary_dim))
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


def _bind(
    schema: OpSchema,
    x: Layout,
    cos: Layout,
    sin: Layout,
    positions: Layout | None,
    mode: str,
    layout: str,
    rotary_dim: int | None,
) -> Binding:
    check_dtypes(schema, (x, cos, sin, positions))
    check_plain(x=x, cos=cos, sin=sin, positions=positions)
    attributes = {"mode": choice(schema, "mode", mode), "layout": choice(schema, "layout", layout)}
    if len(x.shape) != 4:
        raise ArgumentError(f"x has shape {x.shape}; it must have 4 dimensions, {layout}")
    sizes = dict(zip(layout, x.shape, strict=True))
    attributes["rotary_dim"] = rotated = _rotated_size(rotary_dim, x)
    _check_tables(x, cos, sin, positions, sizes, rotated)

    factors: dict[str, list[Dim]] = {}

    def spec(tensor: Layout, place: int, known_last: bool = True) -> TensorSpec:
        names = [f"input{place}_{axis}" for axis in range(len(tensor.shape) - known_last)]
        sizes.update(zip(names, tensor.shape, strict=False))
        factors.update({name: [(place, axis)] for axis, name in enumerate(names)})
        return TensorSpec(tensor.dtype, (*names, *tensor.shape[len(names) :]))

    x_spec, table_spec = spec(x, _X), spec(cos, _COS)
    inputs = (x_spec, table_spec, table_spec, spec(positions, _POSITIONS, known_last=False) if positions else None)
    return Binding(
        outputs=(x,),
        attributes=attributes,
        rows=sizes["B"] * sizes["S"],
        open_axes=(range(3), *[range(len(cos.shape) - 1)] * 2, range(len(positions.shape) if positions else 0)),
        view=KernelView(inputs, (x_spec,), sizes, factors=factors),
        conditions=_conditions(cos, positions, layout),
        prepare=functools.partial(_check_positions, cos) if positions else None,
    )


def _rotated_size(rotary_dim: int | None, x: Layout) -> int:
    head = x.shape[-1]
    if head > MAX_HEAD_SIZE:
        raise ArgumentError(f"x has shape {x.shape}; the limit on the head size is {MAX_HEAD_SIZE}")
    if rotary_dim is None:
        if head % 2:
            raise ArgumentError(f"x has shape {x.shape}; its head size must be even, unless rotary_dim is given")
        return head
    if integer("rotary_dim", rotary_dim) % 2 or not 2 <= rotary_dim <= head:
        raise ArgumentError(f"rotary_dim is {rotary_dim}; it must be even, from 2 to x's head size, {head}")
    return int(rotary_dim)


def _check_tables(
    x: Layout, cos: Layout, sin: Layout, positions: Layout | None, sizes: dict[str, int], rotated: int
) -> None:
    batch, length = sizes["B"], sizes["S"]
    per_token = ((batch, length), (1, length))
    if sin.shape != cos.shape:
        raise ArgumentError(f"sin has shape {sin.shape}; it must have the shape of cos, {cos.shape}")
    if len(cos.shape) not in (2, 3):
        fault = "it must be [length, ·] or [B, S, ·]"
    elif cos.shape[-1] not in (rotated // 2, rotated):
        fault = f"to rotate {rotated} elements (rotary_dim) it must be {rotated // 2} or {rotated} wide"
    elif len(cos.shape) == 3 and positions:
        fault = "with positions it must be [length, ·]"
    elif len(cos.shape) == 3 and cos.shape[:2] not in per_token:
        fault = f"a 3-D table must be [{batch}, {length}, ·]"
    elif len(cos.shape) == 2 and not positions and cos.shape[0] < length:
        fault = f"it needs a row for each of the {length} positions"
    elif positions and positions.shape not in ((length,), *per_token):
        raise ArgumentError(
            f"positions has shape {positions.shape}; for x of shape {x.shape} it must be ({length},) or {per_token[0]}"
        )
    else:
        return
    raise ArgumentError(f"cos has shape {cos.shape} and x has shape {x.shape}; {fault}")


def _conditions(cos: Layout, positions: Layout | None, layout: str) -> list[Condition]:
    """`_check_tables` for any batch size and length."""
    batch, length = (_X, 0), (_X, layout.index("S"))
    conditions = [((_SIN, axis), Relation.EQUALS, (_COS, axis)) for axis in range(len(cos.shape) - 1)]
    place, token_axes = (_POSITIONS, len(positions.shape)) if positions else (_COS, len(cos.shape) - 1)
    if token_axes == 2:
        return [*conditions, ((place, 0), Relation.IS_ONE_OR_EQUALS, batch), ((place, 1), Relation.EQUALS, length)]
    return [*conditions, ((place, 0), Relation.EQUALS if positions else Relation.IS_AT_LEAST, length)]


def _check_positions(cos: Layout, inputs: Arrays) -> Arrays:
    positions = inputs[_POSITIONS]
    if positions.size:
        # Read as unsigned, a negative position is a huge one, so one pass finds both faults.
        worst = positions.flat[positions.view(f"u{positions.itemsize}").argmax()]
        if not 0 <= worst < cos.shape[0]:
            raise ArgumentError(
                f"positions holds {worst}; cos has shape {cos.shape}, so they must be from 0 to {cos.shape[0] - 1}"
            )
    return inputs


DISPATCHER = Dispatcher("fused_rope", _bind)
