"""Finding rotary position embedding."""

from dataclasses import replace
from itertools import product

from onnxscript import ir

from tbe_ops.patterns.onnx.replacement import Feed, Replacement, aligned
from tbe_ops.patterns.onnx.shape_arithmetic import slices
from tbe_ops.patterns.onnx.values import (
    Value,
    attribute,
    both_orders,
    integers,
    operands,
    producer,
    sizes,
    source,
    uncast,
)

ROOTS = ("Add", "Concat", "Reshape", "Cast", "RotaryEmbedding")


def match(y: Value) -> Replacement | None:
    rotated = uncast(y)
    fusion = _match_whole(rotated) or _match_by_element(rotated) or _match_by_pair(rotated)
    return fusion and replace(fusion, result=y)


def _match_whole(y: Value) -> Replacement | None:
    if not (node := producer(y, "RotaryEmbedding")):
        return None
    x, *others = (value for value in operands(node) if value is not None)
    attributes = {
        "mode": "interleaved" if attribute(node, "interleaved") else "half",
        "layout": "BNSD",
        "rotary_dim": attribute(node, "rotary_embedding_dim", 0),
    }
    return Replacement("FusedRope", node, y, (Feed(source(x)), *map(Feed, others)), attributes)


def _match_by_element(y: Value) -> Replacement | None:
    """x · cos + join(−second, first) · sin"""
    for straight, crossed in both_orders(y, "Add"):
        for (x, cos), (turned, sin) in product(both_orders(straight, "Mul"), both_orders(crossed, "Mul")):
            joined = _match_join(uncast(turned))
            if joined and (negation := producer(joined[0], "Neg")):
                halves = joined[1], operands(negation)[0]
                if _whole_of(halves[0]) is source(x):
                    return _fusion(y, uncast(turned), halves, joined[2], (cos, sin), per_pair=False)
    return None


def _match_by_pair(y: Value) -> Replacement | None:
    """join(first · cos − second · sin, second · cos + first · sin)"""
    joined = _match_join(y)
    if not joined or not (difference := producer(joined[0], "Sub")):
        return None
    sums = [
        {frozenset(map(source, pair)) for term in terms for pair in both_orders(term, "Mul")}
        for terms in both_orders(joined[1], "Add")
    ]
    for (first, cos), (second, sin) in product(*(both_orders(term, "Mul") for term in operands(difference))):
        wanted = {frozenset(map(source, pair)) for pair in ((second, cos), (first, sin))}
        if (
            wanted in sums
            and _whole_of(first) is _whole_of(second) is not None
            and _whole_of(cos) is not _whole_of(first)
        ):
            return _fusion(y, y, (first, second), joined[2], (cos, sin), per_pair=True)
    return None


def _match_join(value: Value) -> tuple[Value, Value, str] | None:
    """Two tensors joined along the last axis, end to end or in turns, and the mode that this implies."""
    reshape = producer(value, "Reshape")
    concat = producer(operands(reshape)[0] if reshape else value, "Concat")
    if not concat or len(concat.inputs) != 2 or not _is_last([attribute(concat, "axis")], concat):
        return None
    first, second = operands(concat)
    if not reshape:
        return first, second, "half"
    stacked = [producer(part, "Unsqueeze") for part in (first, second)]
    parts = [operands(node)[0] for node in stacked if node and _is_last(integers(node, "axes", 1), node)]
    return (parts[0], parts[1], "interleaved") if len(parts) == 2 else None


def _is_last(axes: list[int] | None, node: ir.Node) -> bool:
    return axes in ([-1], [len(sizes(node.outputs[0]) or ()) - 1])


def _whole_of(part: Value) -> Value | None:
    node = producer(source(part), "Slice", "Split")
    return source(operands(node)[0]) if node else None


def _positions(part: Value, head: int) -> range | None:
    """Which elements of a head the part holds, if it is cut along the last axis only."""
    part = source(part)
    if node := producer(part, "Slice"):
        bounds = slices(node) or {}
        is_known = list(bounds) == [3] and all(bound is not None and bound.is_Integer for bound in bounds[3])
        return range(*bounds[3]) if is_known and bounds[3][2] > 0 else None
    node = producer(part, "Split")
    if node and len(node.outputs) == 2 and _is_last([attribute(node, "axis", 0)], node):
        start = node.outputs.index(part) * head // 2
        return range(start, start + head // 2) if integers(node, "split", 1) in ([], [head // 2] * 2) else None
    return None


def _fusion(
    y: Value, joined: Value, halves: tuple[Value, Value], mode: str, tables: tuple[Value, Value], *, per_pair: bool
) -> Replacement:
    x, anchor = _whole_of(halves[0]), joined.producer()
    assert x is not None and anchor is not None
    rope, shape = Replacement("FusedRope", anchor, y), sizes(x)
    if not shape or len(shape) != 4 or not shape[3].is_Integer:
        return replace(rope, fault="x is not known to have 4 dimensions and a fixed head size")
    head = int(shape[3])
    pairing = {
        "half": [range(head // 2), range(head // 2, head)],
        "interleaved": [range(0, head, 2), range(1, head, 2)],
    }
    if _whole_of(halves[1]) is not x or [_positions(half, head) for half in halves] != pairing[mode]:
        return replace(rope, fault="the slices are not known to be the two halves of each pair of x")

    cos, sin = (aligned(table, 4) for table in tables)
    for layout in ("BNSD", "BSND"):
        table_shape = (shape[layout.index("S")], shape[3] // 2 if per_pair else shape[3])
        if not cos or cos != sin or cos[0] not in (1, shape[0]) or sizes(joined) != shape:
            break
        if cos[layout.index("N")] == 1 and (cos[layout.index("S")], cos[3]) == table_shape:
            inputs = (Feed(x), *(Feed(table, (cos[0], *table_shape)) for table in tables))
            return replace(rope, inputs=inputs, attributes={"mode": mode, "layout": layout})
    return replace(rope, fault="cos and sin are not known to have one row for each token, shared by the heads")
