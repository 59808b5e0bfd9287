"""Writing fused nodes into an ONNX model."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import sympy
from onnxscript import ir

from tbe_ops.fusion.onnx.already_fused import state_sizes
from tbe_ops.fusion.onnx.shapes import resolver
from tbe_ops.fusion.report import NearMiss
from tbe_ops.fusion.search import Fusion, search
from tbe_ops.fusion.selection import Selection
from tbe_ops.patterns.graph import OUR_TYPES, Tensor
from tbe_ops.patterns.match import unit_axes
from tbe_ops.patterns.onnx.translations import RUNTIME_DOMAIN
from tbe_ops.patterns.onnx.values import DOMAIN, Value
from tbe_ops.patterns.onnx.view import OnnxGraph

_AXES_AS_INPUT = 13  # of Squeeze and Unsqueeze, since this opset


def rewrite(model: ir.Model, selection: Selection) -> list[NearMiss]:
    """The new nodes are in our domain, and each keeps its operands' dtypes and shapes in `meta["operands"]`."""
    fusions, near_misses = search(OnnxGraph(model, partial(resolver, model)), selection)
    if fusions:
        writer = _Writer(model)
        nodes = [writer.write(fusion) for fusion in fusions]
        model.opset_imports[DOMAIN] = 1
        model.graph.sort()  # a residual sum now comes from its norm, and may have had earlier readers
        ir.passes.common.RemoveUnusedNodesPass()(model)
        state_sizes(model, [node for node in nodes if node.graph is not None])
    return near_misses


def runtime_warnings(model: ir.Model) -> list[str]:
    """One for each type of node that is left and that only ONNX Runtime knows."""
    opset = model.opset_imports[""]
    counts = Counter(
        node.op_type
        for node in model.graph.all_nodes()
        if node.domain == RUNTIME_DOMAIN
        or (not node.domain and node.op_type not in OUR_TYPES and not onnx.defs.has(node.op_type, opset))
    )
    return [
        f"{count} {op_type} left, which is not ONNX's at opset {opset}; if ONNX Runtime's optimiser wrote it, "
        "give the model from before that"
        for op_type, count in sorted(counts.items())
    ]


class _Writer:
    def __init__(self, model: ir.Model) -> None:
        self._opset = model.opset_imports[""]
        self._names = set(ir.convenience.create_value_mapping(model.graph))

    def write(self, fusion: Fusion) -> ir.Node:
        self._fusion, self._count = fusion, 0
        self._origins = {step.origin for step in fusion.replaced}
        inputs = [self._value(each) for each in fusion.inputs]
        for reader, x in fusion.shape_readers():
            reader.origin.node.replace_input_with(0, self._value(x))
        outputs = [self._new(each) for each in fusion.outputs]
        name = self._unique(f"{fusion.name}/{fusion.op_type}")
        node = ir.node(fusion.op_type, inputs, fusion.attributes, domain=DOMAIN, outputs=outputs, name=name)
        node.meta["operands"] = [each.type for each in fusion.inputs]
        fusion.replaced[0].origin.node.prepend(node)
        for tensor, value in zip(fusion.outputs, outputs, strict=True):
            self._take_over(tensor, value)
        return node

    def _take_over(self, tensor: Tensor, new: Value) -> None:
        if (old := tensor.value) is not None:
            new.name, old.name = old.name, new.name
            new.type, new.shape = old.type, old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        tensor.value = new

    def _value(self, tensor: Tensor) -> Value:
        """An operand is built if the model lacks it, or has it only from a node that is to go."""
        step = tensor.step
        if step is None or (tensor.value is not None and not self._goes(tensor)):
            return tensor.value
        inputs = [self._value(each) for each in step.inputs]
        if step.kind == "add":
            value = self._node(tensor, "Add", inputs)
        elif step.kind == "cast":
            value = self._node(tensor, "Cast", inputs, to=int(_data_type(tensor)))
        elif step.kind == "concat":
            value = self._node(tensor, "Concat", inputs, axis=step["axis"])
        elif step.kind == "full":
            array = np.full(tensor.type.shape or (), step["value"], tensor.dtype)
            value = self._node(tensor, "Constant", [], value=ir.tensor(array))
        elif step.kind == "repeat":
            node = step["step"].origin.node
            value = self._node(tensor, node.op_type, [*inputs, *node.inputs[1:]], **node.attributes)
        else:
            value = self._with_unit_axes(inputs[0], step.inputs[0], tensor)
        self._take_over(tensor, value)
        return value

    def _goes(self, tensor: Tensor) -> bool:
        add = tensor.made_by("add")
        return add is not None and add.origin in self._origins and tensor.value.producer() is add.origin.node

    def _with_unit_axes(self, value: Value, before: Tensor, after: Tensor) -> Value:
        shape = before.shape or ()
        dropped, missing = unit_axes(shape, after.shape or ())
        between = Tensor(after.dtype, tuple(size for axis, size in enumerate(shape) if axis not in dropped))
        for result, op_type, axes in ((between, "Squeeze", dropped), (after, "Unsqueeze", missing)):
            if axes and self._opset < _AXES_AS_INPUT:
                value = self._node(result, op_type, [value], axes=axes)
            elif axes:
                array = ir.tensor(np.array(axes, "int64"))
                given = self._node(Tensor("int64", (len(axes),)), "Constant", [], value=array)
                value = self._node(result, op_type, [value, given])
        return value

    def _node(self, result: Tensor, op_type: str, inputs: Sequence[Value | None], **attributes: Any) -> Value:
        value = self._new(result)
        self._fusion.replaced[0].origin.node.prepend(
            ir.node(op_type, inputs, attributes, outputs=[value], name=value.name)
        )
        return value

    def _new(self, tensor: Tensor) -> Value:
        self._count += 1
        value = ir.Value(name=self._unique(f"{self._fusion.name}/{self._fusion.op_type}/{self._count}"))
        value.meta["dtype"] = _data_type(tensor)
        if tensor.shape is not None:
            value.meta["sizes"] = tuple(map(sympy.sympify, tensor.shape))
        return value

    def _unique(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name


def _data_type(tensor: Tensor) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(tensor.dtype))
