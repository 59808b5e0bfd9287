"""An epsilon below float32's range must not turn a row of zeros into NaN. PyTorch is in test_unusual_arguments.py."""

import numpy as np
import pytest

import tbe_ops as ops

ZEROS = np.zeros((2, 8), "float32")


@pytest.mark.parametrize("epsilon", [1e-40, 1e-300])
def test_in_tensorflow(epsilon):
    import tensorflow as tf

    import tbe_ops.tensorflow as fused

    x = tf.Variable(ZEROS)
    with tf.GradientTape() as tape:
        y = fused.rms_norm(x, epsilon=epsilon)
    assert not np.any(y) and np.isfinite(tape.gradient(y, x)).all()


@pytest.mark.parametrize("epsilon", [1e-40, 1e-300])
def test_in_mindspore(epsilon, tmp_path, monkeypatch):
    import mindspore as ms

    import tbe_ops.mindspore as fused

    monkeypatch.chdir(tmp_path)
    y, dx = ms.value_and_grad(lambda x: fused.rms_norm(x, epsilon=epsilon))(ms.Tensor(ZEROS))
    assert not y.asnumpy().any() and np.isfinite(dx.asnumpy()).all()


def test_in_a_fused_model(tmp_path):
    import onnx
    import onnxruntime

    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]> m (float[2, 8] x, float[8] gamma) => (float[2, 8] y) {
            y = LayerNormalization<epsilon = 1.0>(x, gamma)
        }""")
    model.graph.node[0].attribute[0].f = 1e-40
    onnx.save(model, tmp_path / "plain.onnx")
    assert ops.fuse(tmp_path / "plain.onnx", tmp_path / "fused.onnx", target="onnxruntime").fused
    session = onnxruntime.InferenceSession(tmp_path / "fused.onnx")
    assert not np.any(session.run(None, {"x": ZEROS, "gamma": np.ones(8, "float32")}))
