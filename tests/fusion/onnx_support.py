"""Small ONNX models written as text, and the check that every fused model must pass."""

import numpy as np
import onnx

import tbe_ops as ops


def write(path, signature, body, *, opset=17, dtype="float32", **weights):
    """A tuple in `weights` is the shape of random values. Floats and float arrays are stored in `dtype`."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> model {signature} {{ {body} }}')
    random = np.random.default_rng(0)
    for name, value in weights.items():
        array = random.standard_normal(value) if isinstance(value, tuple) else np.array(value)
        array = array.astype(dtype) if array.dtype.kind == "f" else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path)
    return path


def fuse_and_verify(path, output=None, **options):
    """Our nodes run both on the kernels and as local functions, and the result must be valid ONNX."""
    output = output or path.with_name("fused.onnx")
    report = ops.fuse(path, output, target="onnxruntime", verify=True, **options)
    assert report.verification.passed, report.verification
    onnx.checker.check_model(output, full_check=True)
    return report


def op_types(path):
    return [node.op_type for node in onnx.load(path, load_external_data=False).graph.node if node.op_type != "Constant"]
