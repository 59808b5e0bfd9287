"""Fusing the graphs that Keras and tf.nn really write. Every fused graph is run and compared with its original."""

import dataclasses
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tbe_ops import ArgumentError
from tbe_ops.fusion import fuse
from tbe_ops.fusion.tensorflow import rewrite

layers = keras.layers
TOKENS = (None, None, 16)
DTYPES = ["float32", "float16"]


def weights(*shape, dtype="float32"):
    return tf.constant(np.random.default_rng(shape).uniform(-1, 1, shape).astype(dtype))


def built(layer, *shapes):
    """With random weights: a gamma of ones and a beta of zeros would hide mistakes."""
    layer(*(keras.Input(batch_shape=shape) for shape in shapes or [TOKENS]))
    generator = np.random.default_rng(0)
    layer.set_weights([generator.uniform(-1, 1, value.shape) for value in layer.get_weights()])
    return layer


def trace(function, *shapes, dtype="float32"):
    specs = [tf.TensorSpec(shape, dtype, f"input{index}") for index, shape in enumerate(shapes or [TOKENS])]
    return tf.function(lambda *inputs: function(*inputs), autograph=False).get_concrete_function(*specs)


def freeze(path, function, *shapes, dtype="float32"):
    graph = convert_variables_to_constants_v2(trace(function, *shapes, dtype=dtype)).graph
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return path


@pytest.fixture
def fused(tmp_path):
    """Freeze, fuse and verify a function. Returns the report and the nodes written."""

    def run(function, *shapes, dtype="float32", soc=None):
        model = freeze(tmp_path / "model.pb", function, *shapes, dtype=dtype)
        report = fuse(model, tmp_path / "fused.pb", target="tensorflow", soc=soc, verify=True)
        assert report.verification.passed
        assert report.verification.errors
        assert max(report.verification.errors.values()) < (1e-5 if dtype == "float32" else 1e-2)
        return report, tf.compat.v1.GraphDef.FromString((tmp_path / "fused.pb").read_bytes()).node

    return run


def computing(nodes):
    return [node.op for node in nodes if node.op not in ("Const", "Identity", "Placeholder")]


def only(nodes, op_type):
    (node,) = (node for node in nodes if node.op == op_type)
    return node


def moments_norm(x, gamma=None, beta=None, axes=(-1,)):
    return tf.nn.batch_normalization(x, *tf.nn.moments(x, axes, keepdims=True), beta, gamma, 1e-3)


def rms(x, axis=-1, epsilon=1e-6, keepdims=True):
    return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), axis, keepdims=keepdims) + epsilon)


def erf_gelu(x, root_two=2**0.5):
    return x * (0.5 * (1.0 + tf.math.erf(x / root_two)))


@pytest.mark.parametrize(
    ("dtype", "approximate", "shape", "bias"),
    [
        ("float32", False, (None, 16), True),
        ("float32", True, TOKENS, False),
        ("float16", False, TOKENS, True),
        ("float16", True, (2, 3, 16), True),
    ],
)
def test_gelu_and_dense(fused, dtype, approximate, shape, bias):
    dense = built(layers.Dense(8, use_bias=bias, dtype=dtype), shape)
    report, nodes = fused(lambda x: dense(keras.activations.gelu(x, approximate)), shape, dtype=dtype)
    assert (computing(nodes), report.near_misses) == (["FusedGeluMatMul"], [])
    node = only(nodes, "FusedGeluMatMul")
    assert (node.attr["approximate"].s, len(node.input)) == (b"tanh" if approximate else b"none", 2 + bias)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.nn.gelu(x) @ weights(16, 8) + weights(8),
        lambda x: tf.matmul(tf.nn.gelu(x, approximate=True), weights(16, 16), transpose_b=True),
        lambda x: tf.nn.bias_add(tf.tensordot(erf_gelu(x), weights(16, 8), 1), weights(8)),
        lambda x: tf.einsum("abc,dc->abd", tf.identity(erf_gelu(x, 1.4142)), weights(16, 16)),
    ],
)
def test_gelu_and_product_in_tf_nn(fused, function):
    assert computing(fused(function)[1]) == ["FusedGeluMatMul"]


@pytest.mark.parametrize(
    ("dtype", "gamma", "beta"),
    [("float32", False, False), ("float32", True, False), ("float32", False, True), ("float16", True, True)],
)
def test_layer_norm(fused, dtype, gamma, beta):
    layer = built(layers.LayerNormalization(scale=gamma, center=beta, dtype=dtype))
    parameters = weights(16, dtype=dtype) if gamma else None, weights(1, 1, 16, dtype=dtype) if beta else None
    report, nodes = fused(lambda x: (layer(x), moments_norm(x, *parameters)), dtype=dtype)
    assert (computing(nodes), report.near_misses) == (["FusedLayerNorm"] * 2, [])
    assert {len(node.input) for node in nodes if node.op == "FusedLayerNorm"} == {3 if beta else 1 + gamma}


@pytest.mark.parametrize("policy", [*DTYPES, "mixed_float16"])
def test_rms_norm(fused, policy):
    layer = built(layers.RMSNormalization(dtype=policy))
    report, _ = fused(lambda x: (layer(x), rms(x, epsilon=1e-3)), dtype=layer.compute_dtype)
    assert (report.fused, report.near_misses) == ({"FusedRmsNorm": 2}, [])


@pytest.mark.parametrize(("axis", "axes"), [(1, [-2]), ([1, 2], [-2, -1])])
def test_other_axes(fused, axis, axes):
    shape = (None, 16, 16)
    _, nodes = fused(built(layers.LayerNormalization(axis), shape), shape)
    assert computing(nodes) == ["FusedLayerNorm"]
    assert only(nodes, "FusedLayerNorm").attr["axes"].list.i == axes


def test_the_form_of_a_node(fused):
    layer = built(layers.LayerNormalization(epsilon=0.25, dtype="mixed_float16"))

    def function(x):
        total = x + tf.tanh(x)
        return layer(total), total

    report, nodes = fused(function, dtype="float16")
    node = only(nodes, "FusedAddLayerNorm")
    half, single = tf.float16.as_datatype_enum, tf.float32.as_datatype_enum
    assert set(node.attr) == {"T_x", "T_residual", "T_optional", "T_y", "T_sum", "axes", "epsilon"}
    assert [node.attr[f"T_{name}"].type for name in ("x", "residual", "y", "sum")] == [half] * 4
    assert (node.attr["T_optional"].list.type, node.attr["epsilon"].f) == ([single, single], 0.25)
    assert node.input[:2] == ["input0", "Tanh"]
    assert report.inputs == {"input0": (-1, -1, 16)}
    assert set(report.verification.errors) == {"Identity", "Identity_1"}


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@pytest.mark.parametrize("norm_first", [False, True])
def test_a_transformer_block_fuses_whole(fused, policy, norm_first):
    def attend(x):
        return layers.MultiHeadAttention(2, 8, dtype=policy)(x, x)

    def feed_forward(x):
        return layers.Dense(16, dtype=policy)(layers.Dense(32, activation="gelu", dtype=policy)(x))

    keras.utils.set_random_seed(0)
    dtype = keras.DTypePolicy(policy).compute_dtype
    x = tokens = keras.Input(batch_shape=TOKENS, dtype=dtype)
    for part in (attend, feed_forward):
        if norm_first:
            x = x + part(layers.RMSNormalization(dtype=policy)(x))
        else:
            x = layers.LayerNormalization(dtype=policy)(x + part(x))
    report, nodes = fused(keras.Model(tokens, x), dtype=dtype)
    norms = {"FusedRmsNorm": 1, "FusedAddRmsNorm": 1} if norm_first else {"FusedAddLayerNorm": 2}
    assert (report.fused, report.near_misses) == ({"FusedGeluMatMul": 1, **norms}, [])
    assert not {"Mean", "Rsqrt", "Erfc", "NoOp"} & set(computing(nodes))


def test_the_layer_norm_of_keras_before_3_16(fused):
    def function(x):
        mean, variance = tf.nn.moments(x, [2], keepdims=True)
        scale = tf.math.rsqrt(variance + 1e-3) * weights(16)
        return x * scale + (-mean * scale + weights(1, 16))

    assert computing(fused(function)[1]) == ["FusedLayerNorm"]


@pytest.mark.parametrize(("scale", "expected"), [(1.0, {"FusedLayerNorm": 1}), (2.0, {})])
def test_the_layer_norm_of_keras_2(fused, scale, expected):
    def function(x):
        sizes = tf.shape(x)
        rows = sizes[0] * sizes[1]
        channels, parameters = tf.reshape(x, [1, rows, sizes[2], 1]), (tf.fill([rows], each) for each in (scale, 0.0))
        y, _, _ = tf.compat.v1.nn.fused_batch_norm(channels, *parameters, epsilon=1e-3, data_format="NCHW")
        return tf.reshape(y, sizes) * weights(16) + weights(1, 16)

    report, nodes = fused(function)
    assert report.fused == expected
    assert ("FusedBatchNormV3" in computing(nodes)) != bool(expected)


def test_transposes_around_a_norm_become_its_axes(fused):
    _, nodes = fused(lambda x: tf.transpose(rms(tf.transpose(x, [0, 2, 1])) * weights(16), [0, 2, 1]), (None, 16, 16))
    assert computing(nodes) == ["FusedRmsNorm"]
    assert only(nodes, "FusedRmsNorm").attr["axes"].list.i == [-2]


@pytest.mark.parametrize("activation", [tf.nn.silu, tf.nn.gelu])
def test_a_gated_block(fused, activation):
    def function(x):
        gate, up = tf.split(x @ weights(16, 32), 2, -1)
        return tf.tensordot(activation(gate) * up, weights(16, 8), 1) + weights(8)

    report, nodes = fused(function)
    assert (computing(nodes), report.near_misses) == (["BatchMatMulV2", "Split", "FusedGatedMatMul"], [])


def by_halves(x):
    return tf.concat([-x[..., 4:], x[:, :, :, :4]], -1)


def stacked_halves(x):
    first, second = tf.split(x, 2, -1)
    return tf.reshape(tf.stack([-second, first], -2), tf.shape(x))


def by_neighbours(x):
    first, second = tf.unstack(tf.reshape(x, [-1, 5, 3, 4, 2]), axis=-1)
    return tf.reshape(tf.stack([-second, first], -1), tf.shape(x))


@pytest.mark.parametrize(
    ("turn", "mode"), [(by_halves, b"half"), (stacked_halves, b"half"), (by_neighbours, b"interleaved")]
)
def test_rope(fused, turn, mode):
    def function(x, angles):
        return x * tf.cos(angles) + turn(x) * tf.sin(angles)

    report, nodes = fused(function, (None, 5, 3, 8), (5, 1, 8))
    assert (report.fused, report.near_misses) == ({"FusedRope": 1}, [])
    assert only(nodes, "FusedRope").attr["mode"].s == mode and "Neg" not in computing(nodes)


def gelu_read_twice(x):
    activation = tf.nn.gelu(x)
    return activation @ weights(16, 16), activation


def variance_read_twice(x):
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, None, None, 1e-3), variance


def awaited_intermediate(x):
    square = tf.square(x)
    with tf.control_dependencies([square]):
        other = tf.tanh(x)
    return x * tf.math.rsqrt(tf.reduce_mean(square, -1, keepdims=True) + 1e-6), other


def mixed_axes(x):
    mean, variance = tf.nn.moments(x, [1], keepdims=True)[0], tf.nn.moments(x, [2], keepdims=True)[1]
    return tf.nn.batch_normalization(x, mean, variance, None, None, 1e-3)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: erf_gelu(x, 1.4) @ weights(16, 16), "constants around its Erf"),
        (lambda x: tf.matmul(tf.nn.gelu(x), weights(16, 16), adjoint_a=True), "transposes"),
        (lambda x: tf.tensordot(tf.nn.gelu(x), weights(16, 16), [[1], [0]]), "transposed before"),
        (lambda x: tf.einsum("abc,bd->acd", tf.nn.gelu(x), weights(16, 16)), "not a product of the last axis"),
        (lambda x: tf.nn.gelu(x) @ weights(16, 16, 16), "w has shape"),
        (lambda x: weights(16, 16) @ tf.nn.gelu(x), "not the first operand"),
        (gelu_read_twice, "read elsewhere"),
        (variance_read_twice, "read elsewhere"),
        (awaited_intermediate, "control edge"),
        (mixed_axes, "different axes"),
        (lambda x: moments_norm(x, weights(16), axes=[1]), "gamma is [16]"),
        (lambda x: rms(x, keepdims=False), "drops the axes"),
        (lambda x: rms(x, epsilon=tf.abs(weights(16))), "epsilon"),
        (lambda x: rms(x, epsilon=tf.fill([1, 1, 1, 1], 1e-3)), "broadcasts the result"),
        (
            lambda x: tf.tanh(x) * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 1e-6),
            "statistics are not those",
        ),
        (lambda x: rms(tf.cast(x, "float64")), "float64"),
    ],
)
def test_look_alikes_are_left_and_explained(fused, function, reason):
    report, _ = fused(function, (16, 16, 16))
    assert report.fused == {}
    (miss,) = report.near_misses
    assert reason in miss.reason


def test_what_is_no_parameter_stays_outside(fused):
    report, nodes = fused(lambda x: (tf.nn.gelu(x) @ weights(16, 16) + x, rms(x) * weights(16, 1)), (None, 16, 16))
    assert (sorted(computing(nodes)), report.near_misses) == (["AddV2", "FusedGeluMatMul", "FusedRmsNorm", "Mul"], [])


@pytest.mark.parametrize(("shape", "added"), [([-1, 1], (4,)), ([-1, 2], (2,)), ([4, 3], (3,)), ([1, 3, 4], (4,))])
def test_a_bias_after_a_reshape_to_other_columns_stays_outside(fused, shape, added):
    def function(x):
        return tf.reshape(tf.reshape(tf.nn.gelu(x), [-1, 4]) @ weights(4, 4), shape) + weights(*added)

    _, nodes = fused(function, (3, 4))
    assert computing(nodes).count("AddV2") == len(only(nodes, "FusedGeluMatMul").input) - 1 == 1


def test_a_sum_that_may_broadcast_stays_outside(fused):
    report, _ = fused(lambda x, y: rms(x + y), TOKENS, TOKENS)
    assert report.fused == {"FusedRmsNorm": 1}
    assert [(miss.operator, "may broadcast" in miss.reason) for miss in report.near_misses] == [
        ("FusedAddRmsNorm", True)
    ]


def test_inside_a_loop_and_a_branch(fused):
    def function(x):
        x = tf.cond(tf.reduce_sum(x) > 0, lambda: rms(x), lambda: rms(-x))
        return tf.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, moments_norm(x)), (0, x))[1]

    report, _ = fused(function)
    assert (report.fused, list(report.inputs)) == ({"FusedRmsNorm": 2}, ["input0"])
    (miss,) = report.near_misses
    assert "rank" in miss.reason  # TensorFlow infers no shapes inside a loop


def test_a_graph_that_random_inputs_do_not_suit(fused):
    with pytest.raises(ArgumentError, match=r"input0 \(2, 7, 16\)\): Input to reshape .* without verifying"):
        fused(lambda x: tf.reshape(rms(x), [5, 16]))


def test_an_input_past_the_limit_of_verification(fused):
    with pytest.raises(ArgumentError, match=r"limit of 2\^28"):
        fused(rms, (2**24 + 1, 16))


def test_a_sum_serves_one_norm(fused):
    def function(x):
        total = x + tf.tanh(x)
        return rms(total), moments_norm(total)

    assert fused(function)[0].fused == {"FusedAddRmsNorm": 1, "FusedLayerNorm": 1}


def test_control_edges_and_unused_inputs_survive(fused):
    def function(x, unused):
        with tf.control_dependencies([tf.debugging.check_numerics(x, "x", name="check")]):
            return rms(tf.identity(x))

    _, nodes = fused(function, TOKENS, TOKENS)
    assert only(nodes, "FusedRmsNorm").input == ["input0", "^check"]
    assert "input1" in {node.name for node in nodes}


@pytest.mark.parametrize(
    ("soc", "dtype", "count"), [("910b1", "float16", 1), ("910b1", "float32", 0), ("310b1", "float16", 0)]
)
def test_only_what_the_chip_runs(fused, soc, dtype, count):
    report, _ = fused(lambda x: rms(tf.nn.gelu(x) @ weights(16, 16, dtype=dtype), epsilon=1e-3), dtype=dtype, soc=soc)
    assert report.totals.get("GeluMatMul", 0) == count
    assert (report.totals["RmsNorm"], len(report.near_misses)) == (1, 1 - count)


def test_a_wrong_node_fails_verification_and_is_not_written(tmp_path, monkeypatch):
    def with_wrong_axes(graph_def, fusions, *others):
        wrong = [dataclasses.replace(each, attributes={**each.attributes, "axes": [-2]}) for each in fusions]
        rewrite(graph_def, wrong, *others)

    monkeypatch.setattr("tbe_ops.fusion.tensorflow.rewrite", with_wrong_axes)
    output = tmp_path / "fused.pb"
    output.write_text("earlier")
    assert not fuse(freeze(tmp_path / "model.pb", rms), output, verify=True).verification.passed
    assert output.read_text() == "earlier"


def truncated(path):
    path.write_bytes(freeze(path, rms).read_bytes()[:200])


def unfrozen(path):
    path.write_bytes(trace(built(layers.Dense(4))).graph.as_graph_def().SerializeToString())


def dangling(path):
    graph_def = tf.compat.v1.GraphDef.FromString(freeze(path, rms).read_bytes())
    del graph_def.node[0]
    path.write_bytes(graph_def.SerializeToString())


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (truncated, "damaged.*export it again"),
        (dangling, "cannot load it.*input0"),
        (unfrozen, "not frozen.*convert_variables_to_constants_v2"),
        (lambda path: fuse(freeze(path.with_name("first.pb"), rms), path), "already fused"),
        (lambda path: tf.saved_model.save(tf.Module(), path), "frozen"),
    ],
)
def test_unusable_files(tmp_path, write, message):
    model, output = tmp_path / "model.pb", tmp_path / "fused.pb"
    write(model)
    output.write_text("earlier")
    with pytest.raises(ArgumentError, match=message) as error:
        fuse(model, output)
    assert str(model) in str(error.value)
    assert output.read_text() == "earlier"


def test_the_command(cli, tmp_path):
    model = freeze(tmp_path / "model.pb", rms)
    status, printed, _ = cli("fuse", model, "-o", tmp_path / "fused.pb", "--for", "atc", "--verify", "--json")
    assert (status, json.loads(printed)["fused"]) == (0, {"FusedRmsNorm": 1})


@pytest.mark.parametrize(("shape", "inputs"), [(TOKENS, 2), ((2, 3, 16), 1)])
def test_gamma_tells_atc_a_width_that_a_computed_reshape_hides(fused, shape, inputs):
    _, nodes = fused(lambda x: rms(tf.tensordot(x, weights(16, 8), 1)), shape)
    given = only(nodes, "FusedRmsNorm").input
    assert len(given) == inputs
    for gamma in (node for node in nodes if node.name in given[1:]):
        assert tf.make_ndarray(gamma.attr["value"].tensor).tolist() == [1] * 8


def test_for_atc_open_rows_take_the_chips_form(tmp_path):
    model = freeze(tmp_path / "model.pb", lambda x: moments_norm(x, weights(16), weights(16)))
    report = fuse(model, tmp_path / "fused.pb", soc="910B2", verify=True)
    assert report.verification.passed and report.fused == {"FusedLayerNorm": 1}
    nodes = tf.compat.v1.GraphDef.FromString((tmp_path / "fused.pb").read_bytes()).node
    assert only(nodes, "FusedRowNorm").attr["centre"].b
