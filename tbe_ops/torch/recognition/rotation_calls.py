"""A function that may be RoPE, with the operator in front of it.

Such a function serves many shapes in many ways, so it is probed once for each kind of call that it gets.
"""

import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tbe_ops.torch import functions
from tbe_ops.torch.recognition import code
from tbe_ops.torch.recognition.probing import Misfit, Unrecognised, Watch, agrees, apart, noise
from tbe_ops.torch.serving import serves

_MOST_KINDS_OF_CALL = 32  # an argument that counts tokens would have every call probed
_WIDEST_HEAD = 1024  # on a chip

# The axes before the last, by rank. L is at least as long as S.
_LAYOUTS = {3: ("SN", "NS"), 4: ("BNS", "BSN")}
_TABLES = {2: ("L", "S"), 3: ("BS", "S1"), 4: ("B1S", "BS1")}


class Call(NamedTuple):
    """All that may decide what the function does."""

    rank: int
    head: int
    dtype: torch.dtype
    table_rank: int
    table_width: int
    table_dtype: torch.dtype
    arguments: tuple[Any, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()


class Rotation(NamedTuple):
    layout: str
    table: str
    sin_is_first: bool
    mode: str
    rotary_dim: int
    columns: int  # of the tables, that are used
    dtype: torch.dtype = torch.float32  # of the results
    keeps_strides: bool = False


def confirmed(stock: code.Function, probed: code.Function, names: list[str], skipped: int) -> code.Function:
    """`names` are those of the tensors, which follow `skipped` other arguments."""
    count, known = len(names) - 2, dict[Any, tuple[Any, ...]]()
    apart(lambda: _confirm_any(probed, count))

    @torch.compiler.assume_constant_result
    def rotations(*call: Any) -> tuple[Any, ...]:
        if call not in known and len(known) < _MOST_KINDS_OF_CALL:
            known[call] = apart(lambda: tuple(map(tuple, _rotations(probed, count, Call(*call), []))))
        return known.get(call, ())

    def rotate(*arguments: Any, **options: Any) -> Any:
        given = arguments[skipped:]
        tensors: list[Any] = [*given[: count + 2], *[options.get(name) for name in names[len(given) :]]]
        *inputs, first, second = tensors
        rest, named = given[count + 2 :], tuple([each for each in options.items() if each[0] not in names])
        if _are_served(inputs, first, second, [*rest, *[value for _, value in named]]):
            x = inputs[0]
            head, width = operator.index(x.shape[-1]), operator.index(first.shape[-1])
            for rotation in rotations(x.ndim, head, x.dtype, first.ndim, width, first.dtype, rest, named):
                if _fits(x, inputs[-1], first, *rotation[:2]):
                    results = _rotate(inputs, first, second, *rotation)
                    return tuple(results) if count == 2 else results[0]
        return stock(*arguments, **options)

    return rotate


def _are_served(inputs: list[Any], cos: Any, sin: Any, others: list[Any]) -> bool:
    x, last = inputs[0], inputs[-1]
    for other in others:
        if not (other is None or isinstance(other, int | str)):
            return False
    if not (serves("rope", x, cos, sin, None) and (last is x or serves("rope", last, cos, sin, None))):
        return False
    is_alike = last.dtype is x.dtype and last.ndim == x.ndim > 2 and last.shape[-1] == x.shape[-1]
    return is_alike and cos.ndim > 1 and cos.shape == sin.shape


def _fits(x: Tensor, last: Tensor, table: Tensor, layout: str, axes: str) -> bool:
    shape, sizes = x.shape, table.shape
    for axis, name in enumerate(layout):  # as in the probe: a query that is shorter than its keys may be the last rows
        if name != "N" and shape[axis] != last.shape[axis]:
            return False
    length = shape[layout.index("S")]
    if axes == "L":
        return sizes[0] >= length
    if axes[0] == "B" and sizes[0] != (shape[0] if layout[0] == "B" else 1) and sizes[0] != 1:
        return False
    return sizes[axes.index("S")] == length and ("1" not in axes or sizes[axes.index("1")] == 1)


def _tables(first: Tensor, second: Tensor, axes: str, sin_is_first: bool, columns: int) -> tuple[Tensor, Tensor]:
    """cos and sin as the operator takes them."""
    if "1" in axes:
        first, second = first.squeeze(axes.index("1")), second.squeeze(axes.index("1"))
    if columns != first.shape[-1]:
        first, second = first[..., :columns], second[..., :columns]
    return (second, first) if sin_is_first else (first, second)


def _rotate(inputs: list[Tensor], first: Tensor, second: Tensor, *rotation: Any) -> list[Tensor]:
    layout, axes, sin_is_first, mode, rotary_dim, columns, dtype, keeps_strides = rotation
    (cos, sin), results = _tables(first, second, axes, sin_is_first, columns), []
    rotary_dim = None if rotary_dim == inputs[0].shape[-1] else rotary_dim
    for x in inputs:
        x = x if x.dtype is dtype else x.to(dtype)
        x = x if layout[0] == "B" else x[None]
        # Heads are mostly a transposed view of a projection, so rotating them in that order copies nothing.
        is_view = keeps_strides and not x.is_contiguous() and x.stride(1) < x.stride(2)
        order = "BSND" if (layout[-1] == "N") != is_view else "BNSD"
        y = functions.rope(
            x.transpose(1, 2) if is_view else x, cos, sin, mode=mode, layout=order, rotary_dim=rotary_dim
        )
        y = y.transpose(1, 2) if is_view else y
        results.append(y if layout[0] == "B" else y[0])
    return results


def _formula(x: Tensor, first: Tensor, second: Tensor, rotation: Rotation) -> Tensor:
    width, heads = rotation.rotary_dim, rotation.layout.index("N")
    x = x.double().movedim(heads, 0)  # [N, B, S, D] or [N, S, D]
    each = torch.arange(width)
    if rotation.mode == "half":
        partner, pair = each.roll(width // 2), each % (width // 2)
    else:
        partner, pair = each ^ 1, each // 2
    tables = _tables(first, second, rotation.table, rotation.sin_is_first, rotation.columns)
    cos, sin = (table[..., : x.shape[-2], each if rotation.columns == width else pair] for table in tables)
    turned = x[..., :width] * cos + x[..., partner] * torch.where(partner > each, -sin, sin)
    return torch.cat((turned.reshape(*x.shape[:-1], width), x[..., width:]), -1).movedim(0, heads)


def _rotations(function: code.Function, count: int, call: Call, reasons: list[Unrecognised]) -> Iterator[Rotation]:
    """One for each order of axes in which the function is the operator."""
    if call.head > _WIDEST_HEAD:
        return
    for layout, axes in itertools.product(_LAYOUTS.get(call.rank, ()), _TABLES.get(call.table_rank, ())):
        try:
            yield _confirm(function, count, call, layout, axes)
        except Unrecognised as reason:
            reasons.append(reason)


def _confirm(function: code.Function, count: int, call: Call, layout: str, axes: str) -> Rotation:
    sizes = {"B": 2 if "B" in layout else 1, "S": 5, "L": 7, "1": 1}

    def run(dtype: torch.dtype, table_dtype: torch.dtype) -> tuple[list[Tensor], list[Tensor], Any]:
        shapes = [[(sizes | {"N": 3 + 3 * n})[axis] for axis in layout] for n in range(count)]
        inputs = [noise(*shape, call.head, seed=n, dtype=dtype) for n, shape in enumerate(shapes)]
        inputs = [x.transpose(-3, -2).contiguous().transpose(-3, -2) for x in inputs]
        tables = [noise(*map(sizes.__getitem__, axes), call.table_width, seed=n, dtype=table_dtype) for n in (2, 3)]
        results = Watch().call(function, *inputs, *tables, *call.arguments, **dict(call.options))
        if count == 2 and not (type(results) is tuple and len(results) == 2):
            raise Unrecognised("it does not return two tensors")
        return inputs, tables, results if count == 2 else (results,)

    def is_it(rotation: Rotation, inputs: list[Tensor], tables: list[Tensor], results: Any) -> bool:
        dtype = inputs[0].dtype if tables[0].dtype is torch.float32 else tables[0].dtype
        pairs = zip(inputs, results, strict=True)
        return all(agrees(y, _formula(x, tables[0], tables[1], rotation), dtype) for x, y in pairs)

    exact, actual, width = run(torch.float32, torch.float32), run(call.dtype, call.table_dtype), call.table_width
    # A value for each element, one for each pair, or one for each pair in the first half of the table.
    widths = [(width, width), (2 * width, width), (width, width // 2)]
    for (rotary_dim, columns), mode, sin_is_first in itertools.product(widths, ("half", "interleaved"), (False, True)):
        rotation = Rotation(layout, axes, sin_is_first, mode, rotary_dim, columns)
        is_possible = 0 < rotary_dim <= call.head and rotary_dim % 2 == 0
        if is_possible and is_it(rotation, *exact) and is_it(rotation, *actual):
            dtype, *others = {y.dtype for y in actual[2]}
            if not others and (dtype is call.dtype or dtype is call.table_dtype is torch.float32):
                return rotation._replace(dtype=dtype, keeps_strides=not any(y.is_contiguous() for y in actual[2]))
    raise Misfit("its result is not that of the operator")


def _confirm_any(function: code.Function, count: int) -> None:
    reasons: list[Unrecognised] = []
    for rank in (4, 3):
        for table_rank, width in itertools.product((3, 2, 4), (16, 8)):
            call = Call(rank, 16, torch.float32, table_rank, width, torch.float32)
            if any(_rotations(function, count, call, reasons)):
                return
        for reason in reasons:
            if not isinstance(reason, Misfit):
                raise reason
    raise Unrecognised("its result is not that of the operator")
