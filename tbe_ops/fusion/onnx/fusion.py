"""A match: nodes that one of our operators could replace."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
from onnxscript import ir

from tbe_ops.fusion.onnx.values import FLOATS, HALVES, Sizes, Value, constant, dtype, operands, producer, sizes, source
from tbe_ops.fusion.support import UNKNOWN, Operand, refusal

DOMAIN = "tbe_ops"


@dataclass(frozen=True)
class Input:
    """An operand of the new node: a value, in the dtype and shape in which the operator needs it."""

    value: Value
    shape: Sizes | None = None  # differs from the value's only in axes of size 1, unless `reshape` is given
    reshape: ir.Node | None = None  # a Reshape to repeat on the value
    is_ones: bool = False  # stands for ones like the value

    @property
    def sizes(self) -> Sizes | None:
        return sizes(self.value) if self.shape is None else self.shape


@dataclass(frozen=True)
class Fusion:
    op_type: str
    anchor: ir.Node  # names the place, whichever of its optional steps the match includes
    result: Value
    inputs: tuple[Input, ...] = ()  # x first; it is cast to the result's dtype
    attributes: Any = None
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

    def operands(self) -> list[Operand]:
        dtypes = [dtype(self.result), *(dtype(item.value) for item in self.inputs[1:])]
        return [Operand(str(name), known_sizes(item.sizes)) for name, item in zip(dtypes, self.inputs, strict=True)]

    def compiled_axes(self) -> dict[int, Sequence[int]]:
        """By input, the axes whose sizes must be known when the kernel is built. They are counted from the end."""
        if self.op_type == "FusedRope":
            return {index: [-1] for index in range(3)}  # x, cos and sin
        if self.op_type == "FusedGeluMatMul":
            return {1: [-2, -1]}  # w tells K and N
        axes, gamma = self.attributes["axes"], 2 if self.op_type.startswith("FusedAdd") else 1
        return {gamma: range(-len(axes), 0)} if gamma < len(self.inputs) else {0: axes}

    def check(self, soc: str | None) -> str | None:
        """Why the nodes must stay, or None."""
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
        return refusal(self.op_type, self.operands(), self.attributes, soc)


_ONE_DATA_INPUT = ("CastLike", "ReduceMean", "Reshape", "Slice", "Split", "Unsqueeze")


def known_sizes(shape: Sizes | None) -> tuple[int, ...] | None:
    return None if shape is None else tuple(int(size) if size.is_Integer else UNKNOWN for size in shape)


def _is_read_elsewhere(value: Value, nodes: list[ir.Node]) -> bool:
    others = [node for node in value.consumers() if node not in nodes]
    return value.is_graph_output() or any(not producer(node.outputs[0], "Shape") for node in others)


def aligned(value: Value, rank: int) -> Sizes | None:
    """The value's shape as broadcasting sees it beside a tensor of that rank. None if it would raise the rank."""
    shape = sizes(value)
    return None if shape is None or len(shape) > rank else (sympy.Integer(1),) * (rank - len(shape)) + shape


def parameter(value: Value, shape: Sizes | None, axes: list[int]) -> Input | None:
    """`value` as a gamma, beta or bias, if it spans exactly these axes of a tensor of that shape."""
    if not shape:
        return None
    axes = sorted(axis % len(shape) for axis in axes)
    spans = aligned(value, len(shape)) == tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
    return Input(value, tuple(shape[axis] for axis in axes)) if spans else None
