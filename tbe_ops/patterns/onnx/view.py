"""An ONNX model in the patterns' vocabulary. `shapes.infer` must have run."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from onnxscript import ir

from tbe_ops.patterns.graph import FLOATS, OUR_TYPES, Graph, Origin, Tensor
from tbe_ops.patterns.onnx.shape_arithmetic import folded
from tbe_ops.patterns.onnx.translations import TRANSLATIONS, Node
from tbe_ops.patterns.onnx.values import Value, constant, dtype, operands, sizes, subgraphs
from tbe_ops.patterns.sizes import Resolver


class OnnxGraph(Graph):
    def __init__(self, model: ir.Model, resolver: Callable[[Mapping[str, Sequence[int]]], Resolver]) -> None:
        super().__init__(resolver)
        self._tensors: dict[Value, Tensor] = {}
        self._visit(model.graph)

    def weights(self, tensor: Tensor) -> np.ndarray | None:
        if (value := tensor.value) is None:
            return None
        stored = value.const_value if value.is_initializer() else ir.convenience.get_const_tensor(value)
        return folded(value) if stored is None else stored.numpy()

    def _tensor(self, value: Value) -> Tensor:
        if value not in self._tensors:
            shape, array = sizes(value), constant(value)
            is_number = array is not None and array.size == 1 and np.isfinite(array.astype("float64")).all()
            self._tensors[value] = Tensor(
                dtype(value),
                None if shape is None else tuple(int(size) if size.is_Integer else size for size in shape),
                value,
                number=float(array.item()) if array is not None and is_number else None,
                is_output=value.is_graph_output(),
                is_fixed=value.is_initializer(),
            )
        return self._tensors[value]

    def _visit(self, graph: ir.Graph) -> None:
        for node in graph:
            for subgraph in subgraphs(node):
                self._visit(subgraph)
            inputs = [value and self._tensor(value) for value in operands(node)]
            outputs = [self._tensor(value) for value in node.outputs]
            origin = Origin(node, node.name or str(node.outputs[0].name if outputs else ""), node.op_type, graph)
            if inputs and outputs and inputs[0]:
                self._translate(Node(self, origin, inputs, outputs))
            for output in (each for each in outputs if not each.step):
                self.add(origin, "other", [each for each in inputs if each], output)
                output.is_fixed &= not subgraphs(node)

    def _translate(self, node: Node) -> None:
        name = f"{node.source.domain}.{node.source.op_type}".removeprefix(".")
        if name == "Shape":
            node.finish("shape", node.inputs[0])
        elif name in OUR_TYPES:
            given = [each for each in node.inputs if each]
            if all(node.inputs[: len(given)]):
                attributes = {key: each.value for key, each in node.source.attributes.items()}
                self.add_ours(node.origin, given, node.outputs[0], attributes)
        elif name in TRANSLATIONS and node.inputs[0].dtype in (*FLOATS, None):
            TRANSLATIONS[name](node)
