"""A match: nodes that one of our operators could replace."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import sympy
from onnxscript import ir

from tbe_ops.core.declarations import UNKNOWN
from tbe_ops.patterns import TensorType
from tbe_ops.patterns.onnx.values import (
    FLOATS,
    HALVES,
    SymbolicShape,
    Value,
    constant,
    dtype,
    operands,
    producer,
    sizes,
    source,
)

DOMAIN = "tbe_ops"


@dataclass(frozen=True)
class Feed:
    """An operand of the new node: a value, in the dtype and shape in which the operator needs it."""

    value: Value
    shape: SymbolicShape | None = None  # differs from the value's only in axes of size 1, unless `reshape` is given
    reshape: ir.Node | None = None  # a Reshape to repeat on the value
    is_ones: bool = False  # stands for ones like the value

    @property
    def sizes(self) -> SymbolicShape | None:
        return sizes(self.value) if self.shape is None else self.shape


@dataclass(frozen=True)
class Replacement:
    op_type: str
    anchor: ir.Node  # names the place, whichever of its optional steps the match includes
    result: Value
    inputs: tuple[Feed, ...] = ()  # x first; it is cast to the result's dtype
    attributes: Any = None  # by name; those left out have their defaults
    fault: str | None = None  # why this is only a look-alike

    def replaced_nodes(self) -> Iterator[ir.Node]:
        boundary = {source(item.value) for item in self.inputs}
        pending, seen = [self.result], set()
        while pending:
            value = pending.pop()
            node = value.producer()
            is_data = constant(value) is None and source(value) not in boundary
            if node is not None and is_data and node not in seen:
                seen.add(node)
                yield node
                data = operands(node)[:1] if node.op_type in _ONE_DATA_INPUT else operands(node)
                pending += [operand for operand in data if operand is not None]

    def operands(self) -> list[TensorType]:
        dtypes = [dtype(self.result), *(dtype(item.value) for item in self.inputs[1:])]
        return [TensorType(str(name), known_sizes(item.sizes)) for name, item in zip(dtypes, self.inputs, strict=True)]

    def obstacle(self) -> str | None:
        """Why the nodes must stay, whatever the operator takes, or None."""
        if self.fault:
            return self.fault
        x_dtype = dtype(self.inputs[0].value)
        if x_dtype not in FLOATS:
            return f"the type of x is {x_dtype or 'unknown'}"
        # The TorchScript exporter takes a float16 LayerNorm's statistics in float64.
        harmless = (x_dtype, "float32", "float64") if x_dtype in HALVES else (x_dtype,)
        nodes = list(self.replaced_nodes())
        for node in nodes:
            if node.graph is not nodes[0].graph:
                return "part of it is outside this subgraph"
            for value in node.outputs:
                if value is not self.result and _is_read_elsewhere(value, nodes):
                    return f"the result of its {node.op_type} is also read elsewhere"
            if dtype(node.outputs[0]) not in harmless:
                return f"its {node.op_type} gives {dtype(node.outputs[0])}, while x is {x_dtype}"
        return None


_ONE_DATA_INPUT = ("CastLike", "ReduceMean", "Reshape", "Slice", "Split", "Unsqueeze")


def known_sizes(shape: SymbolicShape | None) -> tuple[int, ...] | None:
    return None if shape is None else tuple(int(size) if size.is_Integer else UNKNOWN for size in shape)


def _is_read_elsewhere(value: Value, nodes: list[ir.Node]) -> bool:
    others = [node for node in value.consumers() if node not in nodes]
    return value.is_graph_output() or any(not producer(node.outputs[0], "Shape") for node in others)


def aligned(value: Value, rank: int) -> SymbolicShape | None:
    """The value's shape as broadcasting sees it beside a tensor of that rank. None if it would raise the rank."""
    shape = sizes(value)
    return None if shape is None or len(shape) > rank else (sympy.Integer(1),) * (rank - len(shape)) + shape


def parameter(value: Value, shape: SymbolicShape | None, axes: list[int]) -> Feed | None:
    """`value` as a gamma, beta or bias, if it spans exactly these axes of a tensor of that shape."""
    if not shape:
        return None
    axes = sorted(axis % len(shape) for axis in axes)
    spans = aligned(value, len(shape)) == tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
    return Feed(value, tuple(shape[axis] for axis in axes)) if spans else None
