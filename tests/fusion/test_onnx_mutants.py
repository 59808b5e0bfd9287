"""Every pattern's graph with a few random changes. Whatever is fused then, the result must stay the same."""

import random

import numpy as np
import onnx
import onnxruntime
import pytest
import test_onnx_forms as forms
import test_onnx_patterns as patterns
from onnx_support import write

import tbe_ops as ops

# All sizes are equal, so that a wrong axis or operand still runs.
SIGNATURE = "(float[B, 8, S, 8] x, float[S, 8] cos, float[S, 8] sin) => (float y)"
CONSTANTS = forms.CONSTANTS | patterns.NUMBERS | {"rows": [-1, 8], "back": [8, 8, 8, 8], "narrow": (8, 4)}
BY_PAIR = (
    "a, b = Split<axis=-1>(x) c, d = Split<axis=-1>(cos) p = Mul(a, c) q = Mul(b, d) r = Mul(b, c) s = Mul(d, a) "
    "u = Sub(p, q) t = Add(s, r) y = Concat<axis=3>(u, t)"
)
BODIES = [
    patterns.GELU + "f = Reshape(g, rows) z = Gemm(f, w) k = Reshape(z, back) y = Add(k, bias)",
    "u = Relu(x) k = Add(x, u) " + patterns.LAYER.replace("(x", "(k"),
    patterns.RMS,
    patterns.ROPE,
    BY_PAIR,
    forms.SWIGLU + "z = MatMul(h, w) y = Add(z, bias)",
    forms.VARIANCE + forms.SHIFTED,
    forms.CLAMPED + forms.SHIFTED,
    forms.CHANNELS,
    forms.UNBOUND,
    forms.PARTIAL.replace("cos)", "narrow)").replace("sin)", "narrow)"),
]


def mutate(graph, choose):
    place = choose.randrange(len(graph.node))
    node, kind = graph.node[place], choose.randrange(6)
    earlier = [name for each in graph.node[:place] for name in each.output]
    weights = [each for each in graph.initializer if each.name in node.input]
    if kind == 0:
        node.input[choose.randrange(len(node.input))] = choose.choice([*earlier, "x", "cos", "gamma", "two"])
    elif kind == 1:
        node.input.reverse()
    elif kind == 2 and len(node.input) == 2:
        node.op_type = choose.choice(["Add", "Sub", "Mul", "Div"])
    elif kind == 3:
        graph.output.add(name=node.output[0])
    elif kind == 4 and node.attribute:
        attribute = node.attribute[0]
        attribute.ints[:] = choose.sample(range(4), len(attribute.ints))
        if attribute.HasField("i"):
            attribute.i = choose.randrange(-2, 4)
    elif weights:
        array = onnx.numpy_helper.to_array(weight := choose.choice(weights))
        options = [array[..., None], array[None], array.reshape(1, 1, 1, 1, -1), -array, array * 2, np.flip(array)]
        weight.CopyFrom(onnx.numpy_helper.from_array(np.asarray(choose.choice(options)), weight.name))


def run(path, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, feeds)


@pytest.mark.parametrize("count", [60, pytest.param(3000, marks=pytest.mark.slow)])
def test_no_rewrite_changes_a_result(tmp_path, count):
    values = np.random.default_rng(0)
    shapes = {"x": (8, 8, 8, 8), "cos": (8, 8), "sin": (8, 8)}
    feeds = {name: values.standard_normal(shape, "float32") for name, shape in shapes.items()}
    original, output, fused = tmp_path / "model.onnx", tmp_path / "fused.onnx", 0
    for seed in range(count):
        choose = random.Random(seed)
        signature = SIGNATURE.replace("B", "8").replace("S", "8") if seed % 2 else SIGNATURE
        model = onnx.load(write(original, signature, BODIES[seed % len(BODIES)], **CONSTANTS))
        model.graph.output[0].ClearField("type")
        for _ in range(choose.randint(1, 2)):
            mutate(model.graph, choose)
        onnx.save(model, original)
        try:
            expected = run(original, feeds)
        except Exception:  # the change has broken the model
            continue
        if ops.fuse(original, output, target="onnxruntime").fused:
            fused += 1
            for ours, theirs in zip(run(output, feeds), expected, strict=True):
                assert ours.shape == theirs.shape, seed
                np.testing.assert_allclose(ours, theirs, 1e-2, 1e-3, err_msg=f"seed {seed}")
    assert fused > count / 5
