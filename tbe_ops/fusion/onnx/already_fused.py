"""An ONNX model that came with our nodes: what they are given, and the sizes that ATC must be told again."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import sympy
from onnxscript import ir

from tbe_ops.core.declarations import SAME, UNKNOWN
from tbe_ops.core.errors import ArgumentError
from tbe_ops.fusion.fused_nodes import (
    FusedNode,
    InputShapes,
    NodeInput,
    checked_arguments,
    declared_sizes,
)
from tbe_ops.fusion.onnx import storage
from tbe_ops.fusion.support import form_on_chip, refusal, reported_type
from tbe_ops.operators.registry import operator_of
from tbe_ops.patterns import TensorType
from tbe_ops.patterns.graph import OUR_TYPES
from tbe_ops.patterns.onnx.values import (
    DOMAIN,
    Value,
    constant,
    dtype,
    follows_open_size,
    known_sizes,
    operands,
    producer,
    sizes,
    uncast,
)
from tbe_ops.patterns.sizes import Resolver


class FusedOnnxModel:
    def __init__(self, path: Path, model: ir.Model) -> None:
        self._path, self._model = path, model
        self.ours = [node for node in model.graph.all_nodes() if not node.domain and node.op_type in OUR_TYPES]

    def nodes(self, shapes: InputShapes) -> list[FusedNode]:
        resolver = Resolver({str(value.name): sizes(value) for value in self._model.graph.inputs}, shapes)
        return [_as_fused_node(node, resolver) for node in self.ours]

    def choose_forms(self, soc: str) -> bool:
        changed = [take_form(node, _operand_types(node), soc) for node in self.ours]
        return any(changed)

    def move_to_our_domain(self) -> None:
        """Make each node as a search would have written it, so that a function can define it."""
        for node in self.ours:
            if reason := _move_to_our_domain(node):
                raise ArgumentError(
                    f"{self._path}: its {node.op_type} node {node.name!r} cannot be written in standard nodes, as "
                    f"{reason}; fuse it for atc, or give the original model"
                )

    def loses_sizes(self) -> bool:
        return any(map(_sizes_to_state, self.ours))

    def save_with_sizes(self, output: Path) -> None:
        state_sizes(self._model, self.ours)
        with storage.saving(self._model, self._path, output):
            pass


def state_sizes(model: ir.Model, ours: Sequence[ir.Node]) -> None:
    """Put a Reshape in front of each input that would reach ATC without a size that the kernel needs."""
    names = {value.name for value in ir.convenience.create_value_mapping(model.graph).values()}

    def named(name: str) -> Value:
        while name in names:
            name += "_"
        names.add(name)
        return ir.Value(name=name)

    for node, shapes in [(node, _sizes_to_state(node)) for node in ours]:
        for place, shape in shapes.items():
            stem = f"{node.outputs[0].name}/input{place}"
            wanted, stated = named(f"{stem}_shape"), named(stem)
            value = {"value": ir.tensor(np.array(shape, "int64"))}
            node.prepend(
                [
                    ir.node("Constant", [], value, outputs=[wanted], name=wanted.name),
                    ir.node("Reshape", [node.inputs[place], wanted], outputs=[stated], name=stated.name),
                ]
            )
            node.replace_input_with(place, stated)


def take_form(node: ir.Node, inputs: Sequence[TensorType | None], soc: str | None) -> bool:
    """Turn a node of ours into the chip's form of its operator. Returns whether one suits it."""
    before = node.op_type
    node.op_type, added = form_on_chip(before, inputs, attributes_of(node), soc)
    node.attributes.update({each.name: each for each in ir.convenience.convert_attributes(added)})
    return node.op_type != before


def _move_to_our_domain(node: ir.Node) -> str | None:
    """With the operator in place of a chip's form, all its attributes, and axes from the end. Returns why not."""
    given, types = attributes_of(node), _operand_types(node)
    operator = operator_of(reported_type(node.op_type, given))
    declaration = operator.declaration
    attributes = {each.name: given.get(each.name, each.default) for each in declaration.attributes}
    if not hasattr(operator.part("onnx_function"), operator.name):
        return "no function defines it"
    if reason := refusal(declaration.op_type, types, attributes):
        return reason
    ranks = {each.name: len(x.shape or ()) for each, x in zip(declaration.inputs, types, strict=False) if x}
    for each in declaration.attributes:
        if each.type == "listInt" and (rank := ranks.get(each.axes_of)):
            attributes[each.name] = sorted(axis % rank - rank for axis in attributes[each.name])
    node.op_type, node.domain, node.meta["operands"] = declaration.op_type, DOMAIN, types
    node.attributes.clear()
    node.attributes.update({each.name: each for each in ir.convenience.convert_attributes(attributes)})
    return None


def _operand_types(node: ir.Node) -> list[TensorType | None]:
    return [
        None if value is None else TensorType(str(dtype(value)), known_sizes(sizes(value)) if dtype(value) else None)
        for value in operands(node)
    ]


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def declared_outputs(node: ir.Node) -> list[tuple[ir.DataType | None, tuple[Any, ...] | None]]:
    """For each output of a node of ours, its dtype and symbolic shape, as far as the declaration tells them."""
    declaration = operator_of(node.op_type).declaration
    try:
        inputs, attributes = checked_arguments(declaration, _as_fused_node(node))
        found = declared_sizes(declaration, inputs, attributes)
    except ArgumentError:  # `check_fused_model` will name the node
        return [(None, None)] * len(node.outputs)
    given = dict(zip((each.name for each in declaration.inputs), operands(node), strict=False))
    shapes = [None if value is None else sizes(value) for value in given.values()]
    outputs = []
    for output in declaration.outputs[: len(node.outputs)]:
        chosen = attributes.get(output.dtype_attribute, SAME)
        chosen = output.dtypes[0] if chosen == SAME else chosen  # a dtype, or an input
        kind = given[chosen].meta.get("dtype") if chosen in given else ir.DataType.from_numpy(np.dtype(chosen))
        if (like := output.forms[0].source) in given:
            outputs.append((kind, sizes(given[like])))
        else:
            shape = tuple(map(sympy.sympify, found.symbolic_shape(output.name, shapes))) if found else None
            outputs.append((kind, shape))
    return outputs


def _as_fused_node(node: ir.Node, resolver: Resolver | None = None) -> FusedNode:
    resolve = (resolver or Resolver({}, {})).size

    def describe(value: Value) -> NodeInput:
        shape = sizes(value)
        return NodeInput(dtype(value), None if shape is None else tuple(map(resolve, shape)))

    inputs = [None if value is None else describe(value) for value in operands(node)]
    name = node.name or next((str(value.name) for value in node.outputs), "")
    return FusedNode(name, node.op_type, inputs, attributes_of(node), len(node.outputs))


def _sizes_to_state(node: ir.Node) -> dict[int, list[int]]:
    """For each input that ATC needs a size of and may have lost it, a shape for Reshape, in which 0 keeps a size."""
    declaration = operator_of(node.op_type).declaration
    found = declared_sizes(declaration, *checked_arguments(declaration, _as_fused_node(node)))
    if found is None:
        return {}
    needed = {symbol for symbol in found.fixed_on_chip if found.values[symbol] != UNKNOWN}
    names = [each.name for each in declaration.inputs]
    lost: dict[int, list[str | None]] = {}
    for place, (each, value) in enumerate(zip(declaration.inputs, operands(node), strict=False)):
        if value is not None:
            symbols = found.symbols[each.name]
            lost[place] = [s if s in needed and _is_lost(value, axis) else None for axis, s in enumerate(symbols)]
            if each.forms[0].source not in names:  # a kernel does not look for a size in what is only like another
                needed -= set(symbols) - set(lost[place])
    shapes = {place: [found.values[s] if s in needed else 0 for s in symbols] for place, symbols in lost.items()}
    return {place: shape for place, shape in shapes.items() if any(shape)}


def _is_lost(value: Value, axis: int) -> bool:
    """If one entry of a computed shape is open, ATC's inference takes them all for open."""
    value = uncast(value)
    reshape = producer(value, "Reshape")
    if reshape and (shape := constant(operands(reshape)[1])) is not None and shape[axis] > 0:
        return False
    root = value
    while node := producer(root, "Squeeze", "Unsqueeze"):
        root = uncast(operands(node)[0])
    return follows_open_size(value) if root.producer() else not (sizes(value) or ())[axis].is_Integer
