"""`patch` on Keras models, and weight files that pass between our layers and the stock ones."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tbe_ops import ArgumentError

DATA = np.random.default_rng(0).normal(size=(4, 6, 16)).astype("float32")


@pytest.fixture(scope="module")
def fused():
    """Importing builds the library, which collecting the tests should not."""
    import tbe_ops.tensorflow

    return tbe_ops.tensorflow


class OffsetNorm(layers.Layer):
    """Gemma's."""

    def build(self, shape):
        self.scale = self.add_weight(shape=shape[-1:], initializer="random_normal")

    def call(self, x):
        x = keras.ops.cast(x, "float32")
        unit = x * keras.ops.rsqrt(keras.ops.mean(keras.ops.square(x), -1, keepdims=True) + 1e-6)
        return keras.ops.cast(unit * (1 + keras.ops.cast(self.scale, "float32")), self.compute_dtype)


class FrozenStatistics(layers.Layer):
    def call(self, x):
        return x * tf.math.rsqrt(tf.stop_gradient(tf.reduce_mean(x * x, -1, keepdims=True)) + 1e-6)


class Rotation(layers.Layer):
    def call(self, x):
        heads = tf.reshape(x, [-1, 6, 2, 8])
        angles = np.tile(np.arange(6)[:, None] * 0.1 ** np.arange(4), 2)[None, :, None]
        first, second = tf.split(heads, 2, -1)
        cos, sin = (tf.constant(table, x.dtype) for table in (np.cos(angles), np.sin(angles)))
        return heads * cos + tf.concat([-second, first], -1) * sin


class GatedBlock(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.gate, self.up = (layers.Dense(24, use_bias=False, dtype=self.dtype_policy) for _ in range(2))
        self.down = layers.Dense(16, name="down", dtype=self.dtype_policy)

    def build(self, shape):
        for layer, width in ((self.gate, 16), (self.up, 16), (self.down, 24)):
            layer.build((*shape[:-1], width))

    def call(self, x):
        self.add_loss(1e-3 * tf.reduce_mean(tf.cast(x, "float32") ** 2))
        return self.down(keras.activations.silu(self.gate(x)) * self.up(x))


def build(policy="float32"):
    keras.utils.set_random_seed(0)
    x = keras.Input((6, 16))
    y = layers.LayerNormalization(gamma_initializer="random_normal", name="norm", dtype=policy)(x)
    y = layers.Dense(16, name="second", dtype=policy)(layers.Dense(32, "gelu", name="first", dtype=policy)(y))
    y = GatedBlock(name="block", dtype=policy)(OffsetNorm(name="offset", dtype=policy)(y))
    y = Rotation(name="rotation", dtype=policy)(FrozenStatistics(name="frozen", dtype=policy)(y))
    return keras.Model(x, y)


def our_nodes(model):
    """Those that the result follows from."""
    function = tf.function(model).get_concrete_function(tf.TensorSpec([None, 6, 16]))
    graph_def = tf.compat.v1.graph_util.extract_sub_graph(function.graph.as_graph_def(), [function.outputs[0].op.name])
    return sorted(node.op for node in graph_def.node if node.op.startswith("Fused"))


def test_layers_are_known_by_what_they_compute_and_train_as_before(fused):
    stock, model = build(), build()
    before = model.predict(DATA, verbose=0)
    report = fused.patch(model)
    assert {path.split("/")[-1]: op_type for path, op_type in report.swapped.items()} == {
        "norm": "FusedLayerNorm",
        "second": "FusedGeluMatMul",
        "offset": "FusedRmsNorm",
        "down": "FusedGatedMatMul",
        "rotation": "FusedRope",
    }
    assert [("frozen" in name, reason) for name, reason in report.skipped.items()] == [
        (True, "it stops or replaces a gradient")
    ]
    assert our_nodes(model) == sorted(report.swapped.values()) and not fused.patch(model).swapped
    assert model.predict_function is None and our_nodes(stock) == []
    for result in (model.predict(DATA, verbose=0), model(DATA), tf.function(model, jit_compile=True)(DATA)):
        np.testing.assert_allclose(result, before, atol=2e-5)

    for each in (stock, model):
        each.compile("sgd", "mse")
        each.fit(DATA, DATA.reshape(before.shape), epochs=2, shuffle=False, verbose=0)
    for ours, expected in zip(model.get_weights(), stock.get_weights(), strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-5)

    fused.unpatch(model)
    assert our_nodes(model) == []


@pytest.mark.parametrize(("policy", "tolerance", "count"), [("mixed_float16", 3e-2, 5), ("float64", 1e-5, 2)])
def test_other_dtypes_keep_their_results(fused, policy, tolerance, count):
    model = build(policy)
    before = tf.function(model)(DATA)
    assert len(fused.patch(model).swapped) == count  # the two norms work in float32 under either
    after = tf.function(model)(DATA)
    assert after.dtype == before.dtype
    np.testing.assert_allclose(after, before, atol=tolerance)


def test_a_layer_that_cannot_be_traced_is_searched_in_its_parts(fused):
    class Eager(keras.Model):
        def __init__(self):
            super().__init__(name="eager")
            self.block = GatedBlock()

        def call(self, x):
            return self.block(x).numpy()

    model = Eager()
    with pytest.raises(ArgumentError, match="not built"):
        fused.patch(model)
    model.block.build(DATA.shape)
    report = fused.patch(model)
    assert [*report.swapped.values()] == ["FusedGatedMatMul"] and "only its parts" in report.skipped["eager"]


@tf.custom_gradient
def reversed_gradient(x, factor):
    return tf.identity(x), lambda dy: (-factor * dy, None)


def overridden_gradient(x):
    with tf.compat.v1.get_default_graph().gradient_override_map({"Identity": "Neg"}):
        return tf.identity(x)


@pytest.mark.parametrize("between", [lambda x: reversed_gradient(x, 2.0), overridden_gradient, tf.stop_gradient])
def test_a_block_with_a_gradient_of_its_own_is_left(fused, between):
    model = keras.Sequential([keras.Input((16,)), layers.Dense(8, "gelu"), layers.Lambda(between), layers.Dense(4)])
    report = fused.patch(model)
    assert not report.swapped and [*report.skipped.values()] == ["it stops or replaces a gradient"]


@pytest.mark.parametrize("is_patched_itself", [False, True])
def test_an_activation_that_the_caller_gets_has_its_gradient(fused, is_patched_itself):
    x = keras.Input((6, 16))
    y = (last := layers.Dense(4))(hidden := layers.Dense(8, "gelu")(x))
    both = keras.Model(x, [hidden, y])
    report = fused.patch(both if is_patched_itself else keras.Model(x, y))
    assert bool(report.swapped) != is_patched_itself == bool(report.skipped)

    @tf.function
    def gradient(data):
        with tf.GradientTape() as tape:
            activation, result = both(data)
        return tape.gradient(result, activation, unconnected_gradients="zero")

    np.testing.assert_allclose(gradient(DATA)[0, 0], np.sum(last.kernel, 1), atol=1e-6)


def test_a_mask_that_a_layer_puts_on_its_result_stays(fused):
    class MaskingNorm(OffsetNorm):
        def call(self, x):
            y = super().call(x)
            y._keras_mask = x[..., 0] > 0
            return y

    model = keras.Sequential([keras.Input((6, 16)), MaskingNorm(), layers.GlobalAveragePooling1D()])
    before = tf.function(model)(DATA)
    assert fused.patch(model).swapped
    np.testing.assert_allclose(tf.function(model)(DATA), before, atol=1e-5)


def test_a_patched_model_is_saved_as_a_stock_one(fused, tmp_path):
    model = keras.Sequential([keras.Input((6, 16)), layers.RMSNormalization(), layers.Dense(3)])
    config = model.get_config()
    assert [*fused.patch(model).swapped.values()] == ["FusedRmsNorm"] and model.get_config() == config
    model.save(tmp_path / "m.keras")
    assert our_nodes(keras.saving.load_model(tmp_path / "m.keras")) == []


def test_weight_files_pass_between_our_layers_and_the_stock_ones(fused, tmp_path):
    def model(norm, activated):
        x = keras.Input((6, 16))
        y = layers.Dense(16)(activated(layers.Dense(16)(norm(gamma_initializer="random_normal")(x))))
        return keras.Model(x, layers.LayerNormalization(gamma_initializer="random_normal")(y))

    stock = model(layers.LayerNormalization, lambda x: layers.Dense(16)(layers.Activation("gelu")(x)))
    for source, target in ((stock, ours := model(fused.LayerNorm, fused.GeluDense(16))), (ours, stock)):
        source.set_weights([weight + 0.1 for weight in source.get_weights()])
        source.save_weights(tmp_path / "m.weights.h5")
        target.load_weights(tmp_path / "m.weights.h5")
        np.testing.assert_allclose(target(DATA), source(DATA), atol=1e-5)
    assert type(ours.layers[1]) is fused.LayerNorm
