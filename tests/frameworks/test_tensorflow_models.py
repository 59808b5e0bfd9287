"""The Keras layers, and models that train, are saved, frozen and fused."""

import json
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import tbe_ops
from tbe_ops import ArgumentError
from tbe_ops.operators.judging import expected_outputs
from tbe_ops.operators.registry import operators

layers = keras.layers
TOKENS = tf.TensorSpec([None, None, 16], name="x")


def rope(x, cos, sin, **options):
    return expected_outputs(operators()["rope"], {"x": x, "cos": cos, "sin": sin, **options})[0]


@pytest.fixture(scope="module")
def ops():
    """Importing builds the library, which collecting the tests should not."""
    import tbe_ops.tensorflow

    return tbe_ops.tensorflow


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def randomised(model):
    model.set_weights([0.3 * normal(*weight.shape) + (weight.ndim == 1) for weight in model.get_weights()])
    return model


class Stock:
    """Our layers, made of Keras's."""

    LayerNorm, RMSNorm = layers.LayerNormalization, layers.RMSNormalization

    def AddLayerNorm(self, **options):
        return lambda x, residual: (self.LayerNorm(**options)(total := layers.Add(**options)([x, residual])), total)

    def AddRMSNorm(self, **options):
        return lambda x, residual: (self.RMSNorm(**options)(total := layers.Add(**options)([x, residual])), total)

    def GeluDense(self, units, **options):
        return lambda x: layers.Dense(units, **options)(keras.activations.gelu(x))

    def RotaryEmbedding(self, **options):
        def rotate(x):
            cos, sin = (tf.cast(table, x.dtype)[: tf.shape(x)[1], None] for table in tbe_ops.rope_tables(64, 8))
            first, second = tf.split(x, 2, -1)
            return tf.concat([first * cos - second * sin, second * cos + first * sin], -1)

        return layers.Lambda(rotate, output_shape=lambda shape: shape, **options)


def block(kit, dtype="float32"):
    """A transformer block that has each of the six layers."""
    tokens = keras.Input((None, 16))
    x = kit.LayerNorm(dtype=dtype)(tokens)
    query, key, value = (layers.EinsumDense("bsw,wnd->bsnd", (None, 2, 8), dtype=dtype)(x) for _ in range(3))
    query, key = (kit.RotaryEmbedding(dtype=dtype)(heads) for heads in (query, key))
    scores = keras.ops.softmax(keras.ops.einsum("bsnd,btnd->bnst", query, key) / 8)
    heads = keras.ops.einsum("bnst,btnd->bsnd", scores, value)
    x, total = kit.AddRMSNorm(dtype=dtype)(layers.EinsumDense("bsnd,ndw->bsw", (None, 16), dtype=dtype)(heads), tokens)
    x = kit.GeluDense(16, dtype=dtype)(layers.Dense(32, dtype=dtype)(x))
    x, _ = kit.AddLayerNorm(dtype=dtype)(x, total)
    return randomised(keras.Model(tokens, kit.RMSNorm(dtype=dtype)(x)))


def frozen(model):
    function = tf.function(lambda x: model(x), autograph=False).get_concrete_function(TOKENS)
    return convert_variables_to_constants_v2(function).graph.as_graph_def()


def run_graph(graph_def, x):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.graph_util.import_graph_def(graph_def, name="")
        return session.run("Identity:0", {"x:0": x})


def test_a_block_trains_as_with_stock_layers(ops):
    x, curves, models = normal(10, 6, 16), [], [block(ops), block(Stock())]
    for model in models:
        model.compile(keras.optimizers.SGD(0.2, momentum=0.9), "mse")
        curves.append(model.fit(x, np.roll(x, 1, -1), 4, epochs=8, shuffle=False, verbose=0).history["loss"])
    np.testing.assert_allclose(*curves, rtol=1e-4)
    assert curves[0][-1] < curves[0][0] / 2
    for ours, stock in zip(*(model.weights for model in models), strict=True):
        assert ours.name == stock.name
        np.testing.assert_allclose(ours, stock, atol=1e-4)


def test_mixed_precision(ops):
    x, model = normal(2, 5, 16), block(ops, "mixed_float16")
    with tf.GradientTape() as tape:
        y = model(x)
    assert y.dtype == tf.float16
    np.testing.assert_allclose(y, block(Stock())(x), atol=0.03)
    assert {gradient.dtype for gradient in tape.gradient(y, model.trainable_weights)} == {tf.float32}


RELOAD = """
import sys
import keras, numpy as np, tensorflow as tf
import tbe_ops.tensorflow

x = tf.constant(np.load("x.npy"))
saved = tf.saved_model.load("saved")
with tf.GradientTape() as tape:
    tape.watch(x)
    y = saved.serve(x)
np.savez("results.npz", saved=y, dx=tape.gradient(y, x), keras=keras.saving.load_model("model.keras")(x))
assert not {"tvm", "torch", "mindspore"} & set(sys.modules)
"""


@pytest.mark.slow
def test_saved_models_reload_in_a_new_process_with_a_cold_cache(ops, tmp_path):
    model, x = block(ops), tf.constant(normal(3, 9, 16))
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "saved", input_signature=[TOKENS], verbose=False)
    np.save(tmp_path / "x.npy", x)
    environment = {**os.environ, "TBE_OPS_CACHE": str(tmp_path / "cold")}
    done = subprocess.run([sys.executable, "-c", RELOAD], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = model(x)
    with np.load(tmp_path / "results.npz") as results:
        for name, expected in {"saved": y, "keras": y, "dx": tape.gradient(y, x)}.items():
            np.testing.assert_allclose(results[name], expected, atol=1e-4 if name == "dx" else 1e-5)


def test_the_nodes_of_a_frozen_graph(ops):
    model, x = block(ops), normal(3, 9, 16)
    graph_def = frozen(model)

    def read(value):
        value = getattr(value, value.WhichOneof("value"))
        return [*value.type, *value.i] if hasattr(value, "type") else value

    single = tf.float32.as_datatype_enum

    def form(inputs, outputs, optional, **attributes):
        types = {f"T_{name}": single for name in (*inputs, *outputs)}
        return len(inputs) + optional, {**types, "T_optional": [single] * optional, **attributes}

    assert {
        node.op: (sum(name[0] != "^" for name in node.input), {key: read(value) for key, value in node.attr.items()})
        for node in graph_def.node
        if node.op.startswith("Fused")
    } == {
        "FusedLayerNorm": form(["x"], ["y"], 2, axes=[2], epsilon=np.float32(1e-3)),
        "FusedRmsNorm": form(["x"], ["y"], 1, axes=[-1], epsilon=np.float32(1e-6)),
        "FusedAddLayerNorm": form(["x", "residual"], ["y", "sum"], 2, axes=[2], epsilon=np.float32(1e-3)),
        "FusedAddRmsNorm": form(["x", "residual"], ["y", "sum"], 1, axes=[-1], epsilon=np.float32(1e-6)),
        "FusedGeluMatMul": form(["x", "w"], ["y"], 1, approximate=b"none", transpose_w=False, out_dtype=b"same"),
        "FusedRope": form(["x", "cos", "sin"], ["y"], 0, mode=b"half", layout=b"BSND", rotary_dim=0),
    }
    assert not graph_def.library.function
    np.testing.assert_allclose(run_graph(graph_def, x), model(x), atol=1e-5)


def test_a_frozen_graph_goes_on_to_atc(ops, cli, tmp_path):
    path = tmp_path / "model.pb"
    path.write_bytes(frozen(block(ops)).SerializeToString())
    status, printed, errors = cli("convert", path, "-o", tmp_path / "m.om", "--soc", "910B2", "--dry-run", "--json")
    assert status == 0, errors
    assert {f"--model={path}", "--framework=3", "--input_shape=x:-1,-1,16"} <= set(json.loads(printed)["command"])
    assert sum(json.loads(printed)["fused"].values()) == 7


def test_a_fused_graph_runs_and_matches_the_original(ops, cli, tmp_path):
    model, x = block(Stock()), normal(3, 9, 16)
    (tmp_path / "model.pb").write_bytes(frozen(model).SerializeToString())
    assert cli("fuse", tmp_path / "model.pb", "-o", tmp_path / "fused.pb", "--for", "tensorflow")[0] == 0
    graph_def = tf.compat.v1.GraphDef.FromString((tmp_path / "fused.pb").read_bytes())
    assert {"FusedLayerNorm", "FusedRmsNorm", "FusedGeluMatMul"} <= {node.op for node in graph_def.node}
    np.testing.assert_allclose(run_graph(graph_def, x), model(x), atol=2e-5)


@pytest.mark.parametrize("options", [{"axis": [0, 2]}, {"scale": False, "epsilon": 0.5}, {"dtype": "float16"}])
def test_layer_norm_takes_the_stock_configuration(ops, options):
    x, stock = normal(3, 2, 4), layers.LayerNormalization(**options)
    ours = ops.LayerNorm.from_config(stock.get_config())
    for layer in (ours, stock):
        layer.build(x.shape)
        randomised(layer)
    assert ours(x).dtype == stock(x).dtype
    np.testing.assert_allclose(ours(x), stock(x), atol=2e-3 if "dtype" in options else 1e-5)


def test_gelu_dense_keeps_what_dense_offers(ops):
    x, layer = normal(2, 3, 8), ops.GeluDense(5, "relu", approximate=True, lora_rank=2)
    layer = ops.GeluDense.from_config(layer.get_config())
    layer.build(x.shape)
    expected = tf.nn.relu(tf.nn.gelu(x, approximate=True) @ randomised(layer).kernel + layer.bias)
    np.testing.assert_allclose(layer(x), expected, atol=1e-5)

    layer = ops.GeluDense(5)
    layer.build(x.shape)
    expected = randomised(layer)(x)
    layer.quantize("int8", type_check=False)
    np.testing.assert_allclose(layer(x), expected, atol=0.03)


def test_rotary_embedding_follows_the_positions(ops):
    x, layer = normal(2, 2, 3, 8), ops.RotaryEmbedding(500, sequence_axis=2, mode="interleaved", rotary_dim=4)
    layer = ops.RotaryEmbedding.from_config(layer.get_config())
    tables, options = tbe_ops.rope_tables(20, 4, base=500), {"mode": "interleaved", "layout": "BNSD", "rotary_dim": 4}
    positions = np.array([[7, 8, 9], [19, 0, 4]])
    np.testing.assert_allclose(
        layer(x, positions=positions), rope(x, *tables, positions=positions, **options), atol=1e-5
    )
    np.testing.assert_allclose(layer(x, start_index=7), rope(x, *tables, positions=positions[0], **options), atol=1e-5)
    with pytest.raises(ArgumentError, match="cos has shape"):
        layer(x, positions=np.arange(4))
    with pytest.raises(ArgumentError, match="sequence_axis is 3"):
        ops.RotaryEmbedding(sequence_axis=3)


def test_masks_pass_through_and_xla_is_declined(ops):
    embedded = layers.Embedding(4, 16, mask_zero=True)(np.array([[1, 2, 0]]))
    layer = ops.AddLayerNorm()
    assert [output._keras_mask.numpy().tolist() for output in layer(embedded, embedded)] == [[[True, True, False]]] * 2
    model = block(ops)
    with pytest.warns(UserWarning, match="jit_compile"):
        model.compile(jit_compile=True)
    assert not model.jit_compile


def test_a_missing_compiler_is_named(ops, monkeypatch, tmp_path):
    monkeypatch.setenv("TBE_OPS_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    with pytest.raises(tbe_ops.ToolchainError, match=r"no C\+\+ compiler found"):
        ops.library.load.__wrapped__()


def test_a_second_declaration_is_refused(ops):
    with pytest.raises(tbe_ops.ToolchainError, match="another library has declared"):
        ops.library.load.__wrapped__()


def test_a_missing_tensorflow_is_named():
    program = "import sys; sys.modules['tensorflow'] = None; import tbe_ops.tensorflow"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install tensorflow" in done.stderr
