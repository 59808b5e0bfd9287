"""SavedModels and .keras files are frozen without running their code, and a graph's sizes and constants are right."""

import json
import sys
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from counting import calls_made_by
from tensorflow.core.protobuf import saved_model_pb2

import tbe_ops as ops
from tbe_ops.fusion.tensorflow.reading import read
from tbe_ops.patterns.tensorflow.constants import constant
from tbe_ops.patterns.tensorflow.shapes import Shapes

layers, placeholder = keras.layers, tf.compat.v1.placeholder
ROWS = tf.TensorSpec([None, 8], name="x")
X = np.random.default_rng(0).standard_normal((3, 8), "float32")


def run(graph_def, outputs, **feeds):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(graph_def, name="")
        return session.run([f"{name}:0" for name in outputs], {f"{name}:0": x for name, x in feeds.items()})


def rms(x):
    return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + 1e-6)


LAYERS = {
    "dense": lambda x: tf.reshape(tf.tensordot(x, tf.eye(4), 1), [tf.shape(x)[0], -1, 2, 4]),
    "convolution": lambda x: tf.nn.conv2d(x, tf.ones([3, 3, 4, 4]), 1, "SAME"),
    "opaque": lambda x: tf.raw_ops.ResizeNearestNeighbor(images=x, size=placeholder("int32", [2])),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_ten_times_the_depth_is_ten_times_the_work(kind):
    work = []
    for depth in (2, 2, 20) if kind == "dense" else (8, 8, 80):
        with tf.Graph().as_default() as graph:
            y = x = placeholder("float32", [None, None, 2, 4])
            for _ in range(depth):
                y += LAYERS[kind](y)
        work.append(calls_made_by(lambda graph=graph: Shapes(graph.get_operations())))
    shapes = Shapes(graph.get_operations())
    assert work[2] < 13 * work[1]
    assert (shapes.of(y) == shapes.of(x)) == (kind != "opaque")


def test_sizes_are_those_that_tensorflow_finds():
    with tf.Graph().as_default() as graph:
        x, mask = placeholder("float32", [None, None, 4], "x"), placeholder("float32", [None, 1, 1], "mask")
        batch, length, _ = tf.unstack(tf.shape(x))
        halves = tf.split(x, 2, -1)
        turned = tf.reshape(tf.stack([-halves[1], halves[0]], -1), tf.shape(x))
        rotated = turned * tf.cos(tf.range(0.0, tf.cast(length, "float32")))[None, :, None] + tf.nn.silu(x)
        image = tf.pad(x[..., None], [[0, 0], [1, 2], [0, 0], [0, 0]])
        masked = x + mask
        _ = (
            *(x[:, 1::2], x[-1, -3:], x[:, : length // 2], tf.slice(x, [0, 1, 0], [-1, length - 1, 2])),
            *(*tf.split(x, [1, -1], 1), tf.concat([x, x], 1), tf.tile(x, [2, batch, 1]), tf.reshape(x, [-1, 2])),
            *(tf.nn.max_pool2d(image, 3, 2, "VALID"), tf.nn.conv2d(image, tf.ones([3, 1, 1, 2]), 3, "SAME")),
            *(tf.gather(x, tf.range(batch) * 0, axis=1), tf.one_hot(tf.zeros([batch], "int32"), length, axis=0)),
            *(tf.squeeze(image, -1), tf.reduce_max(x, 1), tf.einsum("...sd,...td->...st", x, masked), tf.transpose(x)),
        )
    shapes = Shapes(graph.get_operations())
    assert shapes.of(rotated) == shapes.of(x) != shapes.of(masked)
    tensors = [tensor for op in graph.get_operations() for tensor in op.outputs]
    with tf.compat.v1.Session(graph=graph) as session:
        for given in ({"x": (1, 2, 4), "mask": (3, 1, 1)}, {"x": (2, 7, 4), "mask": (1, 1, 1)}):
            values = session.run(tensors, {f"{name}:0": np.ones(shape) for name, shape in given.items()})
            resolver = shapes.resolver(given)
            assert [resolver.shape(shapes.of(tensor)) for tensor in tensors] == list(map(np.shape, values))


def test_only_what_is_constant_and_small_is_folded():
    with tf.Graph().as_default() as graph:
        factor = tf.math.rsqrt(tf.cast(tf.shape(placeholder("float32", [None, 16]))[-1], "float32"))
        chain = tf.squeeze(tf.split(tf.range(2.0), 2)[1], 0)
        for _ in range(sys.getrecursionlimit()):
            chain = tf.raw_ops.Neg(x=chain)
        default = tf.compat.v1.placeholder_with_default(1.0, [])
        unknown = [tf.random.uniform([]) + 1, default + 1, tf.fill([2**20, 2**20], 1.0), tf.constant(1) // 0]
    Shapes(graph.get_operations())
    assert (constant(factor), abs(constant(chain))) == (0.25, 1)
    assert list(map(constant, unknown)) == [None] * 4


@pytest.fixture(scope="module")
def block():
    inputs = {"x": keras.Input([8], name="x"), "ids": keras.Input([], dtype="int32", name="ids")}
    hidden = layers.LayerNormalization()(inputs["x"] * layers.Embedding(2, 8)(inputs["ids"]))
    y = layers.Dense(4)(layers.Dense(16, activation="gelu")(layers.Dropout(0.5)(hidden)))
    model = keras.Model(inputs, {"y": y, "x": hidden})
    model.set_weights([np.random.default_rng(1).uniform(-1, 1, each.shape) for each in model.get_weights()])
    return model


@pytest.mark.parametrize("name", ["a b.keras", "saved", "saved/saved_model.pb"])
def test_frozen_for_the_user(block, tmp_path, name):
    if name.endswith(".keras"):
        block.save(tmp_path / name)
    else:
        block.export(tmp_path / "saved", verbose=False)
    report = ops.fuse(tmp_path / name, tmp_path / "fused.pb", verify=True)
    assert report.totals == {"GeluMatMul": 1, "LayerNorm": 1} and report.verification.passed
    assert (report.inputs, report.warnings) == ({"ids": (-1,), "x": (-1, 8)}, [])
    feeds = {"x": X, "ids": np.int32([0, 1, 1])}
    fused = tf.compat.v1.GraphDef.FromString((tmp_path / "fused.pb").read_bytes())
    for actual, key in zip(run(fused, ["y", "x_"], **feeds), "yx", strict=True):
        np.testing.assert_allclose(actual, block(feeds)[key], atol=1e-5)
    if name == "saved":
        with pytest.raises(ops.ArgumentError, match="the model itself"):
            ops.fuse(tmp_path / name, tmp_path / "saved/variables/variables.index")


@pytest.mark.parametrize("name", ["a.keras", "saved"])
def test_our_own_layers_and_convert(cli, tmp_path, name):
    from tbe_ops.tensorflow import RMSNorm

    model = keras.Sequential([keras.Input([16], name="x"), RMSNorm(), layers.LayerNormalization()])
    model.save(tmp_path / name) if name.endswith(".keras") else model.export(tmp_path / name, verbose=False)
    options = ("--soc", "910B1", "--verify", "--dry-run", "--json", "--force")
    status, out, err = cli("convert", tmp_path / name, "-o", tmp_path / "a.om", *options)
    assert status == 0, err
    report = json.loads(out)
    assert report["fused"] == {"FusedLayerNorm": 1, "FusedRmsNorm": 1} and report["verification"]["passed"]
    assert "--input_shape=x:-1,16" in report["command"]


def test_a_saved_model_from_tensorflow_1(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = placeholder("float32", [None, 8])
        y = rms(x) * v1.Variable(X[0], use_resource=False) + v1.Variable(X[1])
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "saved"), {"rows": x}, {"y": y})
        expected = session.run(y, {x: X})
    np.testing.assert_allclose(run(read(tmp_path / "saved"), ["y"], rows=X)[0], expected, atol=1e-6)


def save_function(folder, function):
    module = tf.Module()
    module.gamma = tf.Variable(X[0])
    module.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [2.0]), 0.0)
    module.serve = tf.function(lambda x: function(x, module), input_signature=[ROWS], autograph=False)
    tf.saved_model.save(module, folder)
    return folder


def test_a_loop_over_variables_is_frozen_and_named(tmp_path):
    def function(x, module):
        return rms(tf.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x * module.gamma), (0, x))[1])

    folder = save_function(tmp_path / "saved", function)
    np.testing.assert_allclose(run(read(folder), ["output_0"], x=X)[0], rms(X * X[0] ** 3), atol=1e-6)
    (warning,) = ops.fuse(folder, tmp_path / "fused.pb").warnings
    assert "loop" in warning or "not searched" in warning


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, module: tf.numpy_function(np.sin, [x], "float32", stateful=False), "PyFuncStateless node"),
        (lambda x, module: x * module.gamma.assign_add(X[0]), "cannot be frozen"),
        (lambda x, module: module.table.lookup(tf.cast(x, "int32")), "lookup table"),
    ],
)
def test_saved_models_that_cannot_be_frozen(tmp_path, function, message):
    with pytest.raises(ops.ArgumentError, match=message):
        ops.fuse(save_function(tmp_path / "saved", function), tmp_path / "fused.pb")


def test_a_node_that_writes_a_file_is_never_run(tmp_path):
    def function(x, module):
        tf.io.write_file(str(tmp_path / "written"), "text")
        return rms(x) * module.gamma

    folder = save_function(tmp_path / "saved", function)
    assert ops.fuse(folder, tmp_path / "fused.pb").fused == {"FusedRmsNorm": 1}
    with pytest.raises(ops.ToolchainError, match=r"cannot verify: .* WriteFile"):
        ops.fuse(folder, tmp_path / "fused.pb", verify=True)

    saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    (graph,) = saved.meta_graphs
    graph.saver_def.restore_op_name = graph.signature_def["serving_default"].outputs["output_0"].name[:-2]
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())
    with pytest.raises(ops.ArgumentError, match="restoring its weights would run a WriteFile"):
        ops.fuse(folder, tmp_path / "fused.pb")
    assert not (tmp_path / "written").exists()


def test_missing_weights_are_named(tmp_path):
    folder = save_function(tmp_path / "saved", lambda x, module: x * module.gamma)
    (folder / "variables/variables.index").unlink()
    with pytest.raises(ops.ArgumentError, match="weights cannot be read"):
        ops.fuse(folder, tmp_path / "fused.pb")


@pytest.mark.parametrize(
    ("layer", "old", "new", "message"),
    [
        (lambda: layers.Lambda(lambda x: x), "", "", "has a Lambda, which would run code"),
        (layers.ReLU, '"keras.layers", "class_name": "ReLU"', '"this", "class_name": "ReLU"', "needs ReLU from this"),
        (layers.ReLU, '"keras.layers"', '"keras.src.backend.jax"', "nothing that a file names is imported"),
        (layers.ReLU, "negative_slope", "slope", "cannot load and trace it: .*slope"),
        (layers.ReLU, "{", "", "damaged"),
    ],
)
def test_keras_files_that_are_refused(tmp_path, layer, old, new, message):
    keras.Sequential([keras.Input([8]), layer()]).save(tmp_path / "first.keras")
    with zipfile.ZipFile(tmp_path / "first.keras") as first, zipfile.ZipFile(tmp_path / "a.keras", "w") as edited:
        for name in first.namelist():
            content = first.read(name)
            edited.writestr(name, content.decode().replace(old, new) if name == "config.json" else content)
    with pytest.raises(ops.ArgumentError, match=message):
        ops.fuse(tmp_path / "a.keras", tmp_path / "fused.pb")
    assert not {"this", "keras.src.backend.jax"} & sys.modules.keys()
