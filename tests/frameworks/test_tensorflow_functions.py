"""The functions: values, gradients, nodes and refusals."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from tails import assert_gradients_in_the_tails
from tensorflow.python.framework import kernels

import tbe_ops
from tbe_ops import ArgumentError
from tbe_ops.operators import judging as check
from tbe_ops.operators.norms.cases import norm_case
from tbe_ops.operators.products.cases import gated_case, gated_product_case, product_case
from tbe_ops.operators.registry import operators
from tbe_ops.operators.rope.cases import rope_case

CASES = [
    ("layer_norm", norm_case(["x", "gamma", "beta"], (2, 3, 8), "float32")),
    ("layer_norm", norm_case(["x", "beta"], (2, 3, 8), "float32")),
    ("layer_norm", norm_case(["x", "gamma", "beta"], (3, 2, 4), "float32", (-1, 0))),
    ("layer_norm", norm_case(["x", "gamma", "beta"], (8,), "float16", weight_dtype="float32", mean=300)),
    ("rms_norm", norm_case(["x"], (2, 3, 8), "bfloat16")),
    ("rms_norm", norm_case(["x", "gamma"], (2, 5, 3), "float32", 1)),
    ("add_layer_norm", norm_case(["x", "residual", "gamma", "beta"], (2, 3, 8), "float32")),
    ("add_rms_norm", norm_case(["x", "residual", "gamma"], (2, 3, 8), "float32")),
    ("gelu_matmul", product_case((2, 3, 8, 5), "float32", "none")),
    ("gelu_matmul", product_case((8, 5), "float32", transpose_w=True)),
    ("gelu_matmul", product_case((3, 8, 5), "float16", out_dtype="float32")),
    ("rope", rope_case((2, 3, 2, 8), "float32")),
    ("rope", rope_case((2, 2, 3, 8), "float32", "interleaved", "BNSD", rotary_dim=4, rows="positions [B, S]")),
    ("rope", rope_case((2, 3, 2, 6), "float32", "interleaved", rows="per batch", per_element=True)),
    ("rope", rope_case((2, 2, 3, 8), "float16", "half", "BNSD", rotary_dim=6, rows="positions [S]", per_element=True)),
    ("gelu_matmul", product_case((3, 8, 5), "float32", "sigmoid")),
    ("gated_activation", gated_case((2, 3, 8), "bfloat16")),
    ("gated_activation", gated_case((5,), "float32", "gelu")),
    ("gated_matmul", gated_product_case((2, 3, 8, 5), "float32")),
    ("gated_matmul", gated_product_case((8, 5), "float32", "gelu_tanh", transpose_w=True)),
]
each_case = pytest.mark.parametrize(
    ("name", "arguments"),
    [(name, case.arguments) for name, case in CASES],
    ids=[f"{name} {case.label}" for name, case in CASES],
)
GRADIENT_TOLERANCE = {"float32": 2e-5, "float16": 2**-10, "bfloat16": 2**-7}


@pytest.fixture(scope="module")
def ops():
    """Importing builds the library, which collecting the tests should not."""
    import tbe_ops.tensorflow

    return tbe_ops.tensorflow


def tensors_of(arguments):
    return {key: tf.constant(value) for key, value in arguments.items() if isinstance(value, np.ndarray)}


def numerical_gradient(name, arguments, key, upstream):
    """Central differences of the float64 reference."""
    function = partial(check.expected_outputs, operators()[name])
    wide = arguments | {
        each: value.astype(np.float64)
        for each, value in arguments.items()
        if isinstance(value, np.ndarray) and each != "positions"
    }

    def loss(change):
        outputs = function(wide | {key: wide[key] + change.reshape(wide[key].shape)})
        return sum(
            (output * weights.astype(np.float64)).sum() for output, weights in zip(outputs, upstream, strict=True)
        )

    steps = 1e-5 * np.eye(wide[key].size)
    return np.reshape([(loss(step) - loss(-step)) / 2e-5 for step in steps], wide[key].shape)


@each_case
def test_values_and_gradients_eagerly_and_with_unknown_ranks(ops, name, arguments):
    def run(tensors):
        floats = {key: tensor for key, tensor in tensors.items() if tensor.dtype.is_floating}
        with tf.GradientTape() as tape:
            tape.watch(floats)
            outputs = check.as_tuple(getattr(ops, name)(**(arguments | tensors)))
        upstream = [
            tf.cast(tf.random.stateless_normal(tf.shape(output), [index, 0]), output.dtype)
            for index, output in enumerate(outputs)
        ]
        return outputs, upstream, tape.gradient(list(outputs), floats, upstream)

    tensors = tensors_of(arguments)
    specs = {key: tf.TensorSpec(None, tensor.dtype) for key, tensor in tensors.items()}
    for function in (run, tf.function(run, input_signature=[specs], autograph=False)):
        outputs, upstream, gradients = tf.nest.map_structure(lambda tensor: tensor.numpy(), function(tensors))
        assert check.judge(operators()[name], arguments, outputs if len(outputs) > 1 else outputs[0]).faults == ()
        for key, gradient in gradients.items():
            expected = numerical_gradient(name, arguments, key, upstream)
            assert (gradient.dtype, gradient.shape) == (arguments[key].dtype, expected.shape)
            error = np.abs(gradient.astype(np.float64) - expected).max()
            assert error < GRADIENT_TOLERANCE[gradient.dtype.name] * np.abs(expected).max(), key


def test_gradients_of_the_activations_are_right_in_both_tails(ops):
    def gradients(name, arguments):
        tensors = tensors_of(arguments)
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            y = getattr(ops, name)(**(arguments | tensors))
        return {key: gradient.numpy() for key, gradient in tape.gradient(y, tensors).items()}

    assert_gradients_in_the_tails(gradients)


@pytest.mark.parametrize("in_graph", [False, True])
def test_an_unused_output_and_a_sparse_gradient(ops, in_graph):
    def gradients(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y, total = ops.add_rms_norm(x, x, tf.ones(8))
            picked, stock = tf.gather(y, [1]), tf.gather(x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, True)), [1])
        return [tape.gradient(target, x) for target in (total, picked, stock)]

    x = tf.random.stateless_normal([2, 3, 8], [0, 0])
    of_sum, ours, stock = (tf.function(gradients, autograph=False) if in_graph else gradients)(x)
    np.testing.assert_array_equal(of_sum, np.full(x.shape, 2))
    np.testing.assert_allclose(ours, stock, atol=1e-5)


@pytest.mark.parametrize("index", [2, 6, 9, 12, 18], ids=lambda index: CASES[index][0])
def test_forward_mode_and_second_derivatives_match_differences(ops, index):
    name, arguments = CASES[index][0], CASES[index][1].arguments
    tensors = tensors_of(arguments)
    floats = {key: tensor for key, tensor in tensors.items() if tensor.dtype.is_floating}
    moves = {key: tf.random.stateless_normal(floats[key].shape, [seed, 1]) for seed, key in enumerate(floats)}

    def values_and_gradients(floats):
        with tf.GradientTape() as tape:
            tape.watch(floats)
            outputs = check.as_tuple(getattr(ops, name)(**(arguments | tensors | floats)))
            loss = sum(tf.reduce_sum(tf.sin(output)) for output in outputs)
        return [*outputs, *tape.gradient(loss, floats).values()]

    with tf.autodiff.ForwardAccumulator(floats, moves) as accumulator:
        results = values_and_gradients(floats)
    step = 2e-3
    ahead, behind = (
        values_and_gradients({key: floats[key] + by * moves[key] for key in floats}) for by in (step, -step)
    )
    for found, a, b in zip(accumulator.jvp(results), ahead, behind, strict=True):
        expected = (a - b).numpy() / (2 * step)
        np.testing.assert_allclose(found, expected, atol=5e-3 * np.abs(expected).max())


@pytest.mark.parametrize("order", [1, 2])
def test_a_tensor_that_is_given_twice_counts_once_for_each_use(ops, order):
    x, table = tf.random.stateless_normal([2, 3, 2, 4], [0, 0]), tf.random.stateless_normal([3, 2], [0, 1])

    def derivative(function, order):
        with tf.GradientTape() as tape:
            tape.watch(table)
            value = derivative(function, order - 1) ** 2 if order > 1 else function()
        return tape.gradient(value, table)

    for call in (lambda other: ops.rope(x, table, other), lambda other: ops.gated_activation(table, other)):
        shared, copied = (lambda: call(table) ** 2, lambda: call(table + 0) ** 2)  # noqa: B023
        np.testing.assert_allclose(derivative(shared, order), derivative(copied, order), rtol=1e-5, atol=1e-5)


def test_gammas_gradient_is_accurate_at_a_large_mean(ops):
    x, dy = np.random.default_rng(0).normal([[[30000]], [[0]]], 1, (2, 3, 4096)).astype("float32")
    gamma = tf.Variable(tf.ones(4096))
    with tf.GradientTape() as tape:
        y = ops.layer_norm(x, gamma)
    centred = x - x.mean(-1, keepdims=True, dtype="float64")
    expected = (dy * centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-5)).sum(0)
    np.testing.assert_allclose(tape.gradient(y, gamma, tf.constant(dy)), expected, atol=2e-5)


def test_one_trace_serves_every_batch_and_length(ops, monkeypatch):
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")  # its warnings become errors
    w, gamma = np.random.default_rng(0).normal(size=(2, 5, 8)).astype("float32")
    cos, sin = tbe_ops.rope_tables(600, 8)

    def chain(module, x):
        return module.gelu_matmul(module.rope(module.layer_norm(x, gamma[0]), cos, sin), w, transpose_w=True)

    @tf.function(input_signature=[tf.TensorSpec([None, None, 2, 8])])
    def traced(x):
        y = chain(ops, x)
        assert y.shape.as_list() == [None, None, 2, 5]
        return y, tf.gradients(y, x)[0]

    def compare(size):
        x = np.random.default_rng(size).normal(size=(*size, 2, 8)).astype("float32")
        y, dx = traced(x)
        np.testing.assert_array_equal(y, chain(tbe_ops, x))
        assert dx.shape == x.shape

    sizes = [(1, 1), (3, 32), (2, 512), (2, 0), (0, 4)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(compare, sizes))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ops, x: ops.layer_norm(x, tf.ones(7)), r"layer_norm: gamma has shape \(7,\)"),
        (lambda ops, x: ops.layer_norm(x, None, tf.ones(7)), r"layer_norm: beta has shape \(7,\)"),
        (lambda ops, x: ops.layer_norm(None), "x is None"),
        (
            lambda ops, x: ops.rms_norm(tf.cast(x, "float64")),
            "x has dtype float64; it must be .*convert it with tf.cast",
        ),
        (lambda ops, x: ops.rms_norm(x, axis=4), r"axis is 4"),
        (lambda ops, x: ops.rms_norm(x, axis=1.5), "axis is 1.5"),
        (lambda ops, x: ops.rms_norm(x, epsilon=float("nan")), "epsilon is nan"),
        (lambda ops, x: ops.add_rms_norm(x, x[0]), "residual has shape"),
        (lambda ops, x: ops.gelu_matmul(x, tf.ones([8, 2]), approximate="erf"), "approximate is 'erf'"),
        (lambda ops, x: ops.gelu_matmul(x, tf.ones([8, 2]), out_dtype=tf.float16), "out_dtype is float16"),
        (lambda ops, x: ops.rope(x, x[0, 0], x[0, 0], rotary_dim=0), "rotary_dim is 0"),
    ],
)
def test_bad_arguments(ops, call, message):
    with pytest.raises(ArgumentError, match=message):
        call(ops, tf.ones([1, 2, 2, 8]))


def test_faults_that_show_only_in_the_shape_function_or_the_kernel(ops):
    with pytest.raises(ValueError, match=r"w has shape \[7, 2\]"):
        node = tf.function(lambda x, w: ops.library.load().FusedGeluMatMul(x=x, w=w, optional=[], T_y=x.dtype))
        node.get_concrete_function(tf.TensorSpec([None, 8]), tf.ones([7, 2]))
    traced = tf.function(ops.rms_norm, autograph=False).get_concrete_function(tf.TensorSpec(None), tf.TensorSpec(None))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"rms_norm: gamma has shape \(7,\)"):
        traced(tf.ones([2, 8]), tf.ones(7))
    with pytest.raises(tf.errors.InvalidArgumentError, match="position lies outside"):
        ops.rope(tf.ones([1, 2, 2, 8]), *tbe_ops.rope_tables(4, 8), positions=[0, 4])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"declares output 0 as float16.*float32"):
        ops.library.load().FusedLayerNorm(x=tf.ones([2, 8]), optional=[tf.ones(8)] * 2, T_y=tf.float16)


def test_another_device_is_refused(ops):
    @tf.function(autograph=False)
    def function(x):
        with tf.device("GPU:0"):
            x = tf.tanh(x)
        return ops.rms_norm(x)

    with pytest.raises(ArgumentError, match="rms_norm: x is on /device:GPU:0"):
        function.get_concrete_function(tf.TensorSpec([2, 8]))
    # The second kernel refuses a node that TensorFlow's placer gives to a GPU.
    assert {each.device_type for each in kernels.get_registered_kernels_for_op("FusedRope").kernel} == {"CPU", "GPU"}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("layer_norm", CASES[0][1].arguments),
        ("rms_norm", norm_case(["x", "gamma"], (2, 8), "float32").arguments),
        ("gelu_matmul", {key: value for key, value in CASES[8][1].arguments.items() if key != "out_dtype"}),
        ("gelu_matmul", {key: value for key, value in CASES[15][1].arguments.items() if key != "out_dtype"}),
        ("rope", {key: CASES[11][1].arguments[key] for key in ("x", "cos", "sin", "mode", "layout")}),
    ],
)
def test_the_benchmarks_contenders_agree(name, arguments):
    from tbe_ops.bench.frameworks.tensorflow import contenders

    calls = contenders(name, arguments)
    assert list(calls) == ["in graph", "stock"]
    for call in calls.values():
        np.testing.assert_allclose(call(), check.expected_outputs(operators()[name], arguments)[0], atol=1e-5)
