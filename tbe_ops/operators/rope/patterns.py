"""Finding rotary position embedding.

Models cut a head into pairs and join them again in many ways. So the steps are not listed: they are carried out on the
numbers 1 to D, which shows where each element of a head goes, and with which sign.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from tbe_ops.patterns.algebra import ARITHMETIC, Algebra, Polynomial, symbol
from tbe_ops.patterns.graph import Shape, Step, Tensor, source, upstream
from tbe_ops.patterns.match import Match, aligned, beside, build, shown, widened, with_shape

_ROPE = "FusedRope"
_MOVES = ("cast", "neg", "reshape", "pick")
_HEAD_AXIS = 3
_WIDEST_HEAD = 2**16
_X, _TURNED, _FIRST, _SECOND = map(symbol, ("x", "turned", "first", "second"))

STARTS = ("concat", "rotate")


def matches(step: Step) -> Iterator[Match]:
    if step.kind == "rotate":
        mode = "interleaved" if step["interleaved"] else "half"
        attributes = {"mode": mode, "layout": "BNSD", "rotary_dim": step["rotary_dim"]}
        found = [Match(_ROPE, step, [step.output], step.inputs, attributes)]
    elif len(step.inputs) == 2:
        joins = [*(each.output for each in step.output.read_by("reshape")), step.output]
        found = [match for joined in joins for form in (_by_element, _by_pair) for match in form(step, joined)]
    else:
        pairs = (replace(step, inputs=pair) for pair in itertools.pairwise(step.inputs))
        fault = "one node joins its two parts and others"
        found = [Match(_ROPE, step, fault=fault) for pair in pairs if any(_by_pair(pair, step.output))]
    for rope in [each for each in found if not each.fault] or found[:1]:
        yield from () if rope.fault or rope.attributes.get("rotary_dim") else _with_rest(rope)
        yield rope


def _rotation(cos: Polynomial, sin: Polynomial) -> Polynomial:
    return _X * cos + _TURNED * sin


def _by_element(concat: Step, joined: Tensor) -> Iterator[Match]:
    """x · cos + join(−second, first) · sin"""
    for x in _cut_from(*concat.inputs):
        values = list(Algebra({x: _X, joined: _TURNED}).onward(joined))
        is_exact = any(value.solve(_rotation, 2) for _, value in values)
        if not is_exact and any(value.solve(_rotation, 2, math.inf) for _, value in values):
            yield Match(_ROPE, concat, fault="its two products have other signs or factors than a rotation's")
        for y, value in values:
            if tables := value.solve(_rotation, 2):
                turned = _trace(joined, x)
                modes = [mode for mode, pairs in _pairings(x).items() if np.array_equal(turned, _turn(pairs))]
                yield _rope(Match(_ROPE, concat, [y]), x, modes, tables, per_pair=False)


def _by_pair(concat: Step, joined: Tensor) -> Iterator[Match]:
    """join(first · cos − second · sin, second · cos + first · sin)"""
    left, right = (upstream(part, ["cast", "reshape"])[-1] for part in concat.inputs)
    if not (left.made_by("sub", "add") and right.made_by("add")):
        return
    factors = dict.fromkeys(source(each) for each in upstream(left, ARITHMETIC) if each.made_by("pick", "reshape"))
    for first, second in itertools.permutations(factors, 2):
        algebra = Algebra({first: _FIRST, second: _SECOND})
        tables = algebra.of(left).solve(lambda cos, sin: _FIRST * cos - _SECOND * sin, 2)
        if not tables or not (others := algebra.of(right).solve(lambda cos, sin: _SECOND * cos + _FIRST * sin, 2)):
            continue
        if others != tables:
            if _cut_from(first, second):
                yield Match(_ROPE, concat, fault="its two parts do not read the same cos and the same sin")
            continue
        for x in _cut_from(first, second):
            modes = [
                mode
                for mode, pairs in _pairings(x).items()
                if all(np.array_equal(_trace(part, x), each) for part, each in zip((first, second), pairs, strict=True))
                and np.array_equal(_trace(joined, x, {left: pairs[0], right: pairs[1]}), np.sort(pairs, axis=None))
            ]
            is_plain = joined is concat.output and (left, right) == tuple(concat.inputs)
            if not modes and is_plain and (halves := _as_halves(concat, first, second)):
                x, modes = halves, ["half"]
            for y, value in Algebra({joined: _X}).onward(joined):
                if value.equals(_X):
                    yield _rope(Match(_ROPE, concat, [y]), x, modes, tables, per_pair=True)


def _as_halves(concat: Step, first: Tensor, second: Tensor) -> Tensor | None:
    """DeepSeek takes neighbours for pairs and gives them back as halves. So they are joined before they are turned."""
    are_alike = first.rank == _HEAD_AXIS + 1 and (first.dtype, first.shape) == (second.dtype, second.shape)
    if not are_alike or concat["axis"] != _HEAD_AXIS or any(part.shape != first.shape for part in concat.inputs):
        return None
    return build("concat", [first, second], Tensor(first.dtype, concat.output.shape), axis=_HEAD_AXIS)


def _cut_from(first: Tensor, second: Tensor) -> list[Tensor]:
    """The tensors that both may be parts of, nearest first."""
    wholes = [
        [source(each) for each in itertools.dropwhile(lambda each: not each.made_by("pick"), upstream(part, _MOVES))][
            1:
        ]
        for part in (first, second)
    ]
    return list(dict.fromkeys(each for each in wholes[0] if each in wholes[1]))


def _head(x: Tensor) -> np.ndarray | None:
    size = x.shape[_HEAD_AXIS] if x.shape and len(x.shape) == _HEAD_AXIS + 1 else None
    return np.arange(1, size + 1) if isinstance(size, int) and 0 < size <= _WIDEST_HEAD else None


def _pairings(x: Tensor) -> dict[str, np.ndarray]:
    """By mode, the first and the second elements of the pairs."""
    head = _head(x)
    return {} if head is None or head.size % 2 else {"half": head.reshape(2, -1), "interleaved": head.reshape(-1, 2).T}


def _turn(pairs: np.ndarray) -> np.ndarray:
    turned = np.empty(pairs.size, int)
    turned[pairs - 1] = -pairs[1], pairs[0]
    return turned


def _trace(tensor: Tensor, x: Tensor, given: Mapping[Tensor, np.ndarray] | None = None) -> np.ndarray:
    """Which elements of a head of x the tensor holds, counted from 1. Empty if that is not known."""
    head, nothing = _head(x), np.empty(0, int)
    if head is None or not x.shape:
        return nothing
    known, rows = dict(given or {x: head}), x.shape[:_HEAD_AXIS]
    for each in sorted(upstream(tensor, [*_MOVES, "concat"]), key=lambda each: each.place):
        step = each.made_by(*_MOVES, "concat")
        if each not in known and step and all(operand in known for operand in step.inputs):
            moved = _move(step, [known[operand] for operand in step.inputs], rows)
            known |= {} if moved is None else {each: moved}
    return known.get(tensor, nothing)


def _move(step: Step, parts: list[np.ndarray], rows: Shape) -> np.ndarray | None:
    shape = step.output.shape or ()
    if step.kind in ("cast", "neg"):
        return -parts[0] if step.kind == "neg" else parts[0]
    if step.kind == "reshape":
        moved = parts[0] if shape[:_HEAD_AXIS] == rows else None
    elif step["axis"] is None or step["axis"] < _HEAD_AXIS:
        moved = None
    elif step.kind == "concat":
        moved = np.concatenate(parts, step["axis"] - _HEAD_AXIS)
    else:
        moved = None if step["positions"] is None else parts[0].take(step["positions"], step["axis"] - _HEAD_AXIS)
    sizes = [size for size in shape[_HEAD_AXIS:] if isinstance(size, int)]
    is_known = moved is not None and len(sizes) == len(shape) - _HEAD_AXIS and np.prod(sizes) == moved.size
    return moved.reshape(sizes) if moved is not None and is_known else None


def _rope(rope: Match, x: Tensor, modes: list[str], tables: tuple[Tensor, ...], *, per_pair: bool) -> Match:
    if not x.shape or (head := _head(x)) is None:
        return rope.but(fault=f"x is {shown(x)}; it must have 4 dimensions and a fixed head size")
    if not modes:
        return rope.but(fault="its parts are not known to be the two halves of each pair of x, joined in x's shape")
    cos, sin = (aligned(table, 4) for table in tables)
    for layout in ("BNSD", "BSND"):
        tokens, heads = layout.index("S"), layout.index("N")
        rows = (x.shape[tokens], head.size // 2 if per_pair else head.size)
        if cos and cos == sin and cos[0] in (1, x.shape[0]) and cos[heads] == 1 and (cos[tokens], cos[3]) == rows:
            dtype = rope.outputs[0].dtype
            shaped = [with_shape(table, (cos[0], *rows)) for table in tables]
            common = dtype if all(table.dtype == dtype for table in shaped) else "float32"
            inputs = [widened(x, dtype), *(beside(table, common) for table in shaped)]
            return rope.but(inputs=inputs, attributes={"mode": modes[0], "layout": layout})
    return rope.but(
        fault=f"cos and sin are {shown(tables[0])} and x is {shown(x)}: "
        "they are not known to have one row for each token, shared by the heads"
    )


def _with_rest(rope: Match) -> Iterator[Match]:
    """Only the start of each head is rotated, and the rest is joined to it again."""
    start, y = rope.inputs[0], rope.outputs[0]
    for concat in y.read_by("concat"):
        if len(concat.inputs) == 2 and concat["axis"] == _HEAD_AXIS and concat.output.dtype == y.dtype:
            for x in _cut_from(start, concat.inputs[1])[:1]:
                parts = [_trace(part, x) for part in (start, concat.inputs[1])]
                are_rows = all(part.ndim == 1 and part.size for part in parts)
                if are_rows and np.array_equal(np.concatenate(parts), _trace(x, x)):
                    inputs = [widened(x, y.dtype), *rope.inputs[1:]]
                    attributes = {**rope.attributes, "rotary_dim": parts[0].size}
                    yield rope.but(outputs=[concat.output], inputs=inputs, attributes=attributes)
