"""Running the original and the fused model on the same inputs. Our nodes run on this pack's CPU kernels."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnxscript import ir

from tbe_ops.core.declarations import options_from_attributes
from tbe_ops.core.errors import ToolchainError
from tbe_ops.fusion.verification import Verification, check_sample_size, compare
from tbe_ops.operators.registry import Operator, packaged_operators
from tbe_ops.patterns.onnx.values import DOMAIN, subgraphs

Arrays = Mapping[str, Any]

# For an unknown first size. The dynamo exporter can write nodes that ONNX Runtime runs only at batch 1.
_BATCHES = (2, 1)
_LENGTH = 7  # for any other


def verify(original: Path, fused: Path, tolerance: float) -> Verification:
    model = ir.load(fused, format="protobuf")
    model.meta["folder"] = str(fused.parent)
    inputs, expected = _run_original(original, model.graph)
    runs = [_run_on_kernels(model, inputs), *([_run(str(fused), inputs)] if model.functions else [])]
    results = [compare(expected, outputs, tolerance).errors for outputs in runs]
    return Verification({name: max(errors[name] for errors in results) for name in expected}, tolerance)


def _run_original(path: Path, graph: ir.Graph) -> tuple[Arrays, Arrays]:
    """Inputs that it takes, and its outputs."""
    for batch in _BATCHES:
        inputs = _sample_inputs(path, graph, batch)
        try:
            return inputs, _run(str(path), inputs)
        except Exception as error:  # ONNX Runtime's exceptions share no other base
            reason = str(error)
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
    raise ToolchainError(f"cannot verify: ONNX Runtime does not run {path} on {shapes}: {reason}")


def _sample_inputs(path: Path, graph: ir.Graph, batch: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    chosen: dict[str, int] = {}

    def size_of(size: Any, axis: int) -> int:
        if isinstance(size, int) and size >= 0:
            return size
        usual, name = _LENGTH if axis else batch, getattr(size, "value", None)
        terms = [term.strip() for term in name.split("+")] if name else []  # "past_length + length"
        return sum(int(term) if term.isdigit() else chosen.setdefault(term, usual) for term in terms) or usual

    inputs = {}
    for value in graph.inputs:
        if value.is_initializer():
            continue
        name = str(value.name)
        if value.dtype is None or value.shape is None:
            raise ToolchainError(f"cannot verify: the model does not give the type and rank of its input {name!r}")
        shape = [size_of(size, axis) for axis, size in enumerate(value.shape)]
        check_sample_size(path, name, shape)
        array: np.ndarray
        if "mask" in name:
            array = np.ones(shape)
        elif value.dtype.is_floating_point():
            array = random.standard_normal(shape)
        else:  # indices, which must stay within tables of unknown length
            array = random.integers(10 if name == "input_ids" else 2, size=shape)
        inputs[name] = np.asarray(array).astype(value.dtype.numpy())
    return inputs


def _run(model: str | bytes, inputs: Arrays) -> dict[str, Any]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))


def _run_on_kernels(model: ir.Model, inputs: Arrays) -> dict[str, Any]:
    """ONNX Runtime cannot call Python, so it runs the stretches between our nodes, and ONNX's evaluator the rest."""
    kernels = [_kernel(operator, domain) for operator in packaged_operators().values() for domain in ("", DOMAIN)]
    our_types = {kernel.__name__ for kernel in kernels}
    values = dict(inputs)

    def array_of(value: Any) -> Any:
        return values[value.name] if value.name in values else value.const_value.numpy()

    def needs_kernels(node: ir.Node) -> bool:
        return any(inner.op_type in our_types for inner in _nested([node]))

    for is_ours, group in itertools.groupby(model.graph, needs_kernels):
        nodes = list(group)
        inside = set(_nested(nodes))
        read = [value for node in inside for value in node.inputs if value is not None and value.graph is model.graph]
        feeds = {str(value.name): array_of(value) for value in read if value.producer() not in inside}
        made = [value for node in nodes for value in node.outputs]
        wanted = [str(v.name) for v in made if v.is_graph_output() or not inside.issuperset(v.consumers())]
        stretch = _model_of(nodes, feeds, wanted, model)
        if is_ours:
            values.update(zip(wanted, ReferenceEvaluator(stretch, new_ops=kernels).run(None, feeds), strict=True))
        elif wanted:
            values.update(_run(stretch.SerializeToString(), feeds))
    return {str(value.name): array_of(value) for value in model.graph.outputs}


def _nested(nodes: Sequence[ir.Node]) -> Iterator[ir.Node]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from graph.all_nodes()


def _model_of(nodes: Sequence[ir.Node], inputs: Arrays, outputs: Sequence[str], whole: ir.Model) -> Any:
    helper = onnx.helper

    def describe(name: str, array: Any) -> Any:
        if isinstance(array, list):
            return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(array[0].dtype), None)
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)

    graph = helper.make_graph(
        [ir.serde.serialize_node(node) for node in nodes],
        "stretch",
        [describe(name, array) for name, array in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    imports = [helper.make_opsetid(domain, version) for domain, version in whole.opset_imports.items()]
    model = helper.make_model(graph, opset_imports=imports, ir_version=whole.ir_version)
    onnx.load_external_data_for_model(model, whole.meta["folder"])
    return model


def _kernel(operator: Operator, domain: str) -> type:
    def run(self: Any, *arrays: Any, **attributes: Any) -> tuple[Any, ...]:
        options = options_from_attributes(
            operator.declaration, {name: v.item() if isinstance(v, np.generic) else v for name, v in attributes.items()}
        )
        names = (tensor.name for tensor in operator.declaration.inputs)
        results = operator.function(**dict(zip(names, arrays, strict=False)), **options)
        return results if isinstance(results, tuple) else (results,)

    return type(operator.declaration.op_type, (OpRun,), {"op_domain": domain, "_run": run})
