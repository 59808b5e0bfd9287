"""Questions that the matchers ask about a value of the graph. `shapes.infer` must have run."""

from typing import Any, TypeAlias

import numpy as np
from onnxscript import ir

from tbe_ops.core.declarations import UNKNOWN

Value: TypeAlias = ir.Value
SymbolicShape = tuple[Any, ...]  # SymPy expressions. Two sizes are equal only if they are for every input.

DOMAIN = "tbe_ops"  # of the nodes that a rewrite adds
SMALL = 16  # elements; shapes, axes and bounds have no more


def dtype(value: Value) -> str | None:
    found = value.meta.get("dtype")
    return found.numpy().name if found else None


def sizes(value: Value) -> SymbolicShape | None:
    return value.meta.get("sizes")


def known_sizes(shape: SymbolicShape | None) -> tuple[int, ...] | None:
    return None if shape is None else tuple(int(size) if size.is_Integer else UNKNOWN for size in shape)


def producer(value: Value | None, *op_types: str) -> ir.Node | None:
    """The standard node that computes `value`, if it is of one of these types."""
    node = None if value is None else value.producer()
    return node if node is not None and node.domain == "" and node.op_type in op_types else None


def operands(node: ir.Node, count: int = 0) -> list[Any]:
    """The inputs, with None for absent ones up to `count`."""
    given = [value if value is not None and value.name != "" else None for value in node.inputs]
    return given + [None] * (count - len(given))


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def constant(value: Value | None) -> np.ndarray | None:
    """A small tensor that no input can change."""
    return None if value is None else value.meta.get("constant")


def integers(node: ir.Node, name: str, position: int) -> list[int] | None:
    """A list that is an attribute in older opsets and an input in newer. Empty if absent, None if not constant."""
    if name in node.attributes:
        return list(attribute(node, name))
    value = operands(node, position + 1)[position]
    if value is None:
        return []
    array = constant(value)
    return None if array is None else array.ravel().tolist()


def uncast(value: Value) -> Value:
    """The value before any Identity or Cast."""
    while node := producer(value, "Identity", "Cast", "CastLike"):
        value = operands(node)[0]
    return value


def follows_open_size(value: Value) -> bool:
    """Whether it or anything before it has a size that is not known. Each value is looked at once."""
    pending = [value]
    while pending:
        if "follows_open_size" in (latest := pending.pop()).meta:
            continue
        is_open, node = not all(size.is_Integer for size in sizes(latest) or ()), latest.producer()
        before = [] if is_open or node is None else [each for each in operands(node) if each is not None]
        if missing := [each for each in before if "follows_open_size" not in each.meta]:
            pending += [latest, *missing]
        else:
            latest.meta["follows_open_size"] = is_open or any(each.meta["follows_open_size"] for each in before)
    return value.meta["follows_open_size"]


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [found.as_graph() for found in node.attributes.values() if found.type == ir.AttributeType.GRAPH]
