"""Replacing matches with our nodes, through onnxscript's rewriter."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from onnxscript import ir
from onnxscript.rewriter import pattern

from tbe_ops.fusion.report import NearMiss
from tbe_ops.fusion.selection import Candidate, Selection
from tbe_ops.fusion.support import compiled_axes
from tbe_ops.operators.registry import operator_of, parts
from tbe_ops.patterns.onnx.replacement import DOMAIN, Feed, Replacement
from tbe_ops.patterns.onnx.values import Value, dtype, follows_open_size, operands, producer, sizes, uncast


def rewrite(model: ir.Model, selection: Selection) -> list[NearMiss]:
    """The new nodes are in our domain, and each keeps its operands' dtypes and shapes in `meta["operands"]`."""
    rewriter = _Rewriter(model.opset_imports[""], selection)
    rules = [
        pattern.RewriteRule(_ending_in(root), functools.partial(rewriter.replace, kind), remove_nodes=False)
        for kind in parts("onnx_patterns")
        for root in kind.ROOTS
    ]
    pattern.RewriteRuleSet(rules).apply_to_model(model)
    model.graph.sort()  # a residual sum now comes from its norm, and may have had earlier readers
    return list(rewriter.near_misses.values())


def _ending_in(op_type: str) -> Callable[..., Any]:
    """A pattern names the last node only. Its matcher follows the algebra back, past casts and in any operand order."""
    return lambda op: getattr(op, op_type)(_allow_other_inputs=True, _outputs=["y"])


class _Rewriter:
    def __init__(self, opset: int, selection: Selection) -> None:
        self.opset, self.selection = opset, selection
        self.near_misses: dict[ir.Node, NearMiss] = {}

    def replace(self, kind: ModuleType, op: Any, y: Value) -> Value | None:
        if not (fusion := kind.match(y)):
            return None
        anchor = fusion.anchor
        if reason := self._refusal(fusion):
            name = anchor.name or str(anchor.outputs[0].name)
            self.near_misses.setdefault(anchor, NearMiss(name, fusion.op_type, reason))
            return None
        for reader in y.consumers():
            longer = reader.op_type in kind.ROOTS and kind.match(reader.outputs[0])
            if longer and longer.anchor is anchor and not self._refusal(longer):
                return None  # the rewriter will come to that node
        self.near_misses.pop(anchor, None)

        x = fusion.inputs[0].value
        for node in fusion.replaced_nodes():
            if node.outputs[0] is not y and sizes(node.outputs[0]) == sizes(x):
                _move_shape_readers(node.outputs[0], x)
        added = kind.with_residual(fusion) if hasattr(kind, "with_residual") else None
        if added is None:
            return self._emit(op, fusion, [y])[0]
        result, total = self._emit(op, added, [y, x])
        total.name, total.type, total.shape = x.name, x.type, x.shape
        x.replace_all_uses_with(total, replace_graph_outputs=True)
        return result

    def _refusal(self, fusion: Replacement) -> str | None:
        return fusion.obstacle() or self.selection.judge(_candidate(fusion)).refusal

    def _emit(self, op: Any, fusion: Replacement, replaced: list[Value]) -> list[Value]:
        inputs = [self._operand(op, item) for item in fusion.inputs]
        for index, shape in _sizes_to_state(fusion).items():
            inputs[index] = op.Reshape(inputs[index], op.Constant(value=ir.tensor(np.array(shape, "int64"))))
        if dtype(fusion.inputs[0].value) != dtype(fusion.result):
            inputs[0] = op.Cast(inputs[0], to=int(fusion.result.meta["dtype"]))
        verdict = self.selection.judge(candidate := _candidate(fusion))
        self.selection.take(candidate, verdict)
        for index, name in verdict.casts.items():
            inputs[index] = op.Cast(inputs[index], to=int(ir.DataType.from_numpy(np.dtype(name))))
        declared = operator_of(fusion.op_type).declaration.attributes
        attributes = {each.name: fusion.attributes.get(each.name, each.default) for each in declared}
        attributes |= verdict.attributes
        made = getattr(op, fusion.op_type)(*inputs, **attributes, _domain=DOMAIN, _outputs=len(replaced))
        outputs = list(made) if len(replaced) > 1 else [made]
        for new, old in zip(outputs, replaced, strict=True):
            new.meta.update(old.meta)
        node = outputs[0].producer()
        node.name = f"{fusion.anchor.name or fusion.result.name}/{fusion.op_type}"
        node.meta["operands"] = [
            each._replace(dtype=verdict.casts.get(index, each.dtype)) for index, each in enumerate(fusion.operands())
        ]
        return outputs

    def _operand(self, op: Any, item: Feed) -> Value:
        value, wanted = item.value, item.sizes or ()
        if item.is_ones:
            return op.Constant(value=ir.tensor(np.ones(wanted, value.meta["dtype"].numpy())))
        if item.reshape:
            return op.Reshape(value, operands(item.reshape)[1], **item.reshape.attributes)
        while sizes(value) != wanted and (node := producer(value, "Unsqueeze")):
            value = operands(node)[0]
        dropped, missing = _unit_axes(sizes(value) or (), wanted)
        for op_type, axes in (("Squeeze", dropped), ("Unsqueeze", missing)):
            if axes and self.opset < 13:
                value = getattr(op, op_type)(value, axes=axes)
            elif axes:
                value = getattr(op, op_type)(value, op.Constant(value=ir.tensor(np.array(axes, "int64"))))
        return value


def _candidate(fusion: Replacement) -> Candidate:
    name, inputs = fusion.anchor.name or str(fusion.anchor.outputs[0].name), fusion.operands()
    return Candidate(name, fusion.op_type, inputs, fusion.attributes, lambda _: inputs[0].shape, lambda _: None)


def _sizes_to_state(fusion: Replacement) -> dict[int, list[int]]:
    """For each input whose sizes ATC needs and may have lost, a shape for Reshape, in which 0 keeps a size.

    If one entry of a computed shape is open, ATC's inference takes them all for open, a constant head size included.
    """
    shapes = {}
    for index, axes in compiled_axes(fusion.op_type, fusion.operands(), fusion.attributes).items():
        item = fusion.inputs[index]
        known = item.sizes or ()
        shape = [int(size) if size.is_Integer and axis in axes else 0 for axis, size in enumerate(known, -len(known))]
        is_computed = item.reshape or (uncast(item.value).producer() and not item.is_ones)
        if any(shape) and is_computed and follows_open_size(item.value):
            shapes[index] = shape
    return shapes


def _unit_axes(shape: tuple[Any, ...], wanted: tuple[Any, ...]) -> tuple[list[int], list[int]]:
    """The axes of size 1 to drop from `shape`, then those to insert, to get `wanted`."""
    dropped, missing = [], []
    i = j = 0
    while i < len(shape) or j < len(wanted):
        if shape[i : i + 1] == wanted[j : j + 1]:
            i, j = i + 1, j + 1
        elif shape[i : i + 1] == (1,):
            dropped.append(i)
            i += 1
        else:
            assert wanted[j] == 1
            missing.append(j)
            j += 1
    return dropped, missing


def _move_shape_readers(value: Value, to: Value) -> None:
    for reader in value.consumers():
        if producer(reader.outputs[0], "Shape"):
            reader.replace_input_with(0, to)
