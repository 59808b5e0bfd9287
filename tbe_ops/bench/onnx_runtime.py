"""The cases as ONNX Runtime's fused operators, with the weights as initialisers."""

import ctypes
from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from tbe_ops.bench.timing import Formulation
from tbe_ops.core.workloads import DTYPES, NamedArrays, Workload
from tbe_ops.operators.registry import operators

_OPSETS = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]


def formulations(case: Workload, inputs: NamedArrays, threads: int) -> Iterator[Formulation]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    peer = operators()[case.operator].required_part("onnx_peers")
    inputs = peer.adapted(case, inputs) if hasattr(peer, "adapted") else inputs
    activations = {name: array for name, array in inputs.items() if name in case.activations}
    for precision in dict.fromkeys([case.dtype, "fp32"]):
        weights = {
            name: array if array.dtype.kind == "i" else array.astype(DTYPES[precision])
            for name, array in inputs.items()
            if name not in activations
        }
        for name, nodes in peer.graphs(case, precision).items():
            model = _model(case, nodes, activations, weights, precision)
            try:
                session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
            except NoKernel:
                if precision == "fp32":
                    raise
                continue
            yield _formulation(f"{name} in {precision}", session, case, activations)


def _model(
    case: Workload, nodes: list[onnx.NodeProto], activations: NamedArrays, weights: NamedArrays, precision: str
) -> onnx.ModelProto:
    """The nodes, between casts if they compute in another precision than the case's."""
    stored, computed = (helper.np_dtype_to_tensor_dtype(DTYPES[name]) for name in (case.dtype, precision))
    results = [output.name for output in operators()[case.operator].declaration.outputs]
    suffix = ""
    if stored != computed:
        suffix = "_stored"
        widen = [helper.make_node("Cast", [name + suffix], [name], to=computed) for name in activations]
        narrow = [helper.make_node("Cast", [name], [name + suffix], to=stored) for name in results]
        nodes = [*widen, *nodes, *narrow]
    graph = helper.make_graph(
        nodes,
        case.name,
        [helper.make_tensor_value_info(name + suffix, stored, array.shape) for name, array in activations.items()],
        [helper.make_tensor_value_info(name + suffix, stored, None) for name in results],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(graph, opset_imports=_OPSETS, ir_version=11)


def _formulation(
    name: str, session: onnxruntime.InferenceSession, case: Workload, activations: NamedArrays
) -> Formulation:
    feed = {value.name: array for value, array in zip(session.get_inputs(), activations.values(), strict=True)}
    outputs = [value.name for value in session.get_outputs()]
    shape = case.result_shape
    if case.dtype != "bf16":
        return Formulation(name, partial(session.run, outputs, feed), lambda result: result.reshape(shape))

    # `run` neither takes nor returns bf16 arrays. A binding is the quickest call that does.
    binding = session.io_binding()
    for key, array in feed.items():
        binding.bind_input(key, "cpu", 0, onnx.TensorProto.BFLOAT16, array.shape, array.ctypes.data)

    def call() -> list[onnxruntime.OrtValue]:
        for output in outputs:
            binding.bind_output(output)  # anew, so that the result is allocated as everyone else's is
        session.run_with_iobinding(binding)
        return binding.get_outputs()

    def to_numpy(value: onnxruntime.OrtValue) -> np.ndarray:
        content = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        return np.frombuffer(content, DTYPES["bf16"]).reshape(shape)

    return Formulation(name, call, to_numpy)
