"""The functions and cells in MindSpore, on the CPU. Nothing here runs on Ascend: that is untested."""
# ruff: noqa: F811

import json
from functools import partial

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn, ops
from mindspore_support import (  # noqa: F401
    away_from_the_checkout,
    both_modes,
    graph_mode,
    mode,
    normal,
    slow_in_a_graph,
)
from tails import assert_gradients_in_the_tails

import tbe_ops
import tbe_ops.mindspore as fused
from tbe_ops.bench.frameworks.mindspore import contenders
from tbe_ops.core.binding import Layout
from tbe_ops.core.locations import OP_INFO
from tbe_ops.mindspore import nodes
from tbe_ops.native import cache
from tbe_ops.operators import judging as check
from tbe_ops.operators.registry import framework_operators, operators


def sample(cases, *quick):
    """All but these are slow."""
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


def tensor(array):
    """MindSpore's wheel cannot exchange bfloat16 with NumPy 2."""
    return Tensor(array.astype("float32")).astype(ms.bfloat16) if array.dtype.name == "bfloat16" else Tensor(array)


def array(value):
    return value.astype(ms.float32).asnumpy().astype("bfloat16") if value.dtype == ms.bfloat16 else value.asnumpy()


def unknown(*shape, dtype=ms.float32):
    return Tensor(shape=shape, dtype=dtype)


class Call(nn.Cell):
    """A function of the arrays among `arguments`, which keep their order."""

    def __init__(self, name, arguments):
        super().__init__()
        self.function = getattr(fused, name)
        self.names = tuple(key for key, value in arguments.items() if isinstance(value, np.ndarray))
        self.options = {key: value for key, value in arguments.items() if key not in self.names}
        self.output_count = len(operators()[name].declaration.outputs)

    def construct(self, *tensors):
        if self.names[-1] == "positions":
            return self.function(*tensors[:-1], positions=tensors[-1], **self.options)
        if self.names == ("x", "beta"):
            return self.function(tensors[0], beta=tensors[1], **self.options)
        return self.function(*tensors, **self.options)


class Gradients(nn.Cell):
    """Takes a call's inputs and then its outputs' gradients. `sens_param` would refuse an unknown length."""

    def __init__(self, call):
        super().__init__()
        self.call, self.count = call, len(call.names)

    def weighted(self, *tensors):
        result = self.call(*tensors[: self.count])
        if self.call.output_count == 1:
            return result.float() * tensors[-1].float()
        return result[0] * tensors[-2], result[1] * tensors[-1]

    def construct(self, *tensors):
        return ops.GradOperation(get_all=True)(self.weighted)(*tensors)[: self.count]


def tensors_of(arguments):
    return [tensor(value) for value in arguments.values() if isinstance(value, np.ndarray)]


def assert_correct(name, arguments, result):
    outputs = tuple(map(array, check.as_tuple(result)))
    assert outputs[0].dtype == arguments.get("out_dtype", next(iter(arguments.values())).dtype)
    assert check.judge(operators()[name], arguments, outputs).faults == ()


def norm_inputs(length=3):
    return {"x": normal(2, length, 8), "residual": normal(2, length, 8, seed=1)}


def rope_inputs(x, table, **options):
    return {"x": normal(*x), "cos": normal(*table), "sin": normal(*table, seed=1), **options}


X, GAMMA, BETA = normal(2, 3, 8), normal(8), normal(8, seed=1)
CASES = {
    "layer_norm": ("layer_norm", {"x": X, "gamma": GAMMA, "beta": BETA}),
    "another epsilon": ("layer_norm", {"x": X, "gamma": GAMMA, "beta": BETA, "epsilon": 0.5}),
    "beta alone": ("layer_norm", {"x": X, "beta": BETA}),
    "leading axes": ("layer_norm", {"x": X, "gamma": normal(2, 8), "beta": normal(2, 8, seed=1), "axis": (-1, 0)}),
    "rms_norm": ("rms_norm", {"x": X, "gamma": normal(3), "axis": 1}),
    "one row": ("rms_norm", {"x": BETA, "gamma": GAMMA}),
    "no weights": ("rms_norm", {"x": X}),
    "add_layer_norm": ("add_layer_norm", {**norm_inputs(), "gamma": GAMMA, "beta": BETA}),
    "add_rms_norm": ("add_rms_norm", {**norm_inputs(), "gamma": GAMMA}),
    "gelu_matmul": ("gelu_matmul", {"x": X, "w": normal(8, 5), "bias": normal(5)}),
    "erf": ("gelu_matmul", {"x": X, "w": normal(5, 8), "approximate": "none", "transpose_w": True}),
    "QuickGELU": ("gelu_matmul", {"x": X, "w": normal(8, 5), "approximate": "sigmoid"}),
    "gated_activation": ("gated_activation", {"gate": X, "up": X[::-1].copy(), "activation": "gelu"}),
    "gated_matmul": ("gated_matmul", {"gate": X, "up": X[::-1].copy(), "w": normal(8, 5), "bias": normal(5)}),
    "rope": ("rope", rope_inputs((2, 3, 2, 8), (5, 4))),
    "repeated positions": (
        "rope",
        rope_inputs((2, 2, 3, 8), (5, 4), positions=np.array([[4, 0, 4], [1, 0, 2]]), layout="BNSD", rotary_dim=4),
    ),
    "shared positions": (
        "rope",
        rope_inputs((2, 3, 2, 8), (5, 3), positions=np.int32([3, 1, 1]), mode="interleaved", rotary_dim=6),
    ),
    "table per batch": ("rope", rope_inputs((2, 3, 2, 8), (2, 3, 8), mode="interleaved")),
    "table for any batch": ("rope", rope_inputs((2, 3, 2, 8), (1, 3, 4))),
}


def float64_gradients(name, arguments, douts):
    """Central differences of the reference, for each float input."""
    function = partial(check.expected_outputs, operators()[name])
    floats = [key for key, value in arguments.items() if isinstance(value, np.ndarray) and value.dtype.kind != "i"]
    wide = {key: value for key, value in arguments.items() if key != "out_dtype"}
    wide |= {key: arguments[key].astype("float64") for key in floats}

    def loss(key, index, step):
        moved = wide[key].copy()
        moved[index] += step
        outputs = function(wide | {key: moved})
        return sum((output * dout.astype("float64")).sum() for output, dout in zip(outputs, douts, strict=True))

    return {
        key: np.reshape(
            [(loss(key, index, 1e-6) - loss(key, index, -1e-6)) / 2e-6 for index in np.ndindex(wide[key].shape)],
            wide[key].shape,
        )
        for key in floats
    }


def assert_differentiates(name, arguments, tolerance=1e-5, cell=None):
    call, inputs = Call(name, arguments), tensors_of(arguments)
    outputs = check.as_tuple(getattr(fused, name)(**arguments | dict(zip(call.names, inputs, strict=True))))
    douts = [normal(*y.shape, dtype=array(y).dtype, seed=7 + index) for index, y in enumerate(outputs)]
    if cell is None:
        cell = Gradients(call)
    actual = dict(zip(call.names, cell(*inputs, *map(tensor, douts)), strict=True))
    for key, expected in float64_gradients(name, arguments, douts).items():
        gradient = array(actual[key])
        assert (gradient.dtype, gradient.shape) == (arguments[key].dtype, expected.shape)
        np.testing.assert_allclose(gradient.astype("float64"), expected, rtol=tolerance, atol=tolerance, err_msg=key)


@slow_in_a_graph
@pytest.mark.parametrize(
    "case", sample(CASES, "beta alone", "leading axes", "add_rms_norm", "erf", "repeated positions", "table per batch")
)
def test_values_and_gradients_match_float64(mode, case):
    name, arguments = CASES[case]
    assert_correct(name, arguments, Call(name, arguments)(*tensors_of(arguments)))
    assert_differentiates(name, arguments)


@slow_in_a_graph
@pytest.mark.parametrize(
    ("name", "arguments", "tolerance"),
    [
        ("layer_norm", {"x": X.astype("float16"), "gamma": GAMMA, "beta": BETA.astype("float16")}, 2**-10),
        ("rms_norm", {"x": X.astype("bfloat16"), "gamma": GAMMA.astype("bfloat16")}, 2**-7),
        pytest.param(
            "gelu_matmul",
            {"x": X.astype("float16"), "w": normal(8, 5, dtype="float16"), "out_dtype": "float32"},
            2**-10,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["mixed", "bfloat16", "out_dtype"],
)
def test_narrow_dtypes(mode, name, arguments, tolerance):
    assert_correct(name, arguments, Call(name, arguments)(*tensors_of(arguments)))
    assert_differentiates(name, arguments, tolerance)


@slow_in_a_graph
@pytest.mark.parametrize("order", sample(["second", "forward"], "second"))
def test_higher_derivatives_with_one_tensor_given_many_times(mode, order):
    x, step = Tensor(normal(3, 8)), Tensor(normal(3, 8, seed=1))
    heads = Tensor(normal(1, 3, 1, 8))

    def function(x):
        y = fused.layer_norm(x, x, x, axis=(0, 1)) * fused.gated_activation(x, x)
        return ops.sin(y).sum() + ops.sin(fused.rope(heads, x, x)).sum()

    def slope(x):
        return (ms.grad(function)(x) * step).sum()

    if order == "second":
        actual, differenced = ms.grad(slope)(x), ms.grad(function)
    else:
        actual, differenced = ms.jvp(function, x, step)[1], function
    expected = ((differenced(x + 1e-3 * step) - differenced(x - 1e-3 * step)) / 2e-3).asnumpy()
    np.testing.assert_allclose(actual.asnumpy(), expected, atol=2e-3 * np.abs(expected).max())


@slow_in_a_graph
def test_one_tensor_as_both_tables_and_dgamma_at_a_large_mean(mode):
    x, table = Tensor(normal(2, 3, 2, 8)), Tensor(normal(3, 4))

    def rotate(x, table):
        return fused.rope(x, table, table)

    apart, shared = ms.grad(fused.rope, (1, 2))(x, table, table + 0), ms.grad(rotate, 1)(x, table)
    np.testing.assert_allclose(shared.asnumpy(), (apart[0] + apart[1]).asnumpy(), atol=1e-6)

    rows = 40000 + 2 * normal(2, 16384)
    centred = rows - rows.mean(-1, keepdims=True, dtype="float64")
    dgamma = ms.grad(fused.layer_norm, 1)(Tensor(rows), ops.ones(16384))
    np.testing.assert_allclose(dgamma.asnumpy(), (centred / centred.std(-1, keepdims=True)).sum(0), atol=1e-4)


@pytest.mark.slow
def test_gradients_of_the_activations_are_right_in_both_tails():
    def gradients(name, arguments):
        call = Call(name, arguments)
        found = ops.GradOperation(get_all=True)(call)(*tensors_of(arguments))
        return dict(zip(call.names, map(array, found), strict=True))

    assert_gradients_in_the_tails(gradients)


def test_views_are_read_as_their_values():
    x = Tensor(normal(8, 6)).transpose(1, 0)[1::2]
    assert_correct("rms_norm", {"x": normal(8, 6).T[1::2]}, fused.rms_norm(x))


def of_length(name, length):
    inputs = norm_inputs(length)
    return {
        "layer_norm": {"x": inputs["x"], "gamma": GAMMA, "beta": BETA},
        "rms_norm": {"x": inputs["x"], "gamma": GAMMA},
        "add_layer_norm": {**inputs, "gamma": GAMMA, "beta": BETA},
        "add_rms_norm": {**inputs, "gamma": GAMMA},
        "gelu_matmul": {"x": inputs["x"], "w": normal(8, 5), "bias": normal(5)},
        "gated_activation": {"gate": inputs["x"], "up": inputs["residual"]},
        "gated_matmul": {"gate": inputs["x"], "up": inputs["residual"], "w": normal(8, 5)},
        "rope": rope_inputs((2, length, 2, 8), (max(length, 1), 4)),
    }[name]


def with_open_axes(arguments):
    """The batch size, the length and a table's rows are unknown."""
    counts = {"x": 2, "residual": 2, "gate": 2, "up": 2, "cos": 1, "sin": 1}
    return [
        unknown(*[None] * counts[key], *value.shape[counts[key] :]) if key in counts else Tensor(value)
        for key, value in arguments.items()
    ]


@graph_mode
@pytest.mark.parametrize("name", sample(operators(), "add_layer_norm", "gelu_matmul", "rope"))
def test_one_compilation_serves_every_length(mode, name):
    cell = Call(name, of_length(name, 1))
    cell.set_inputs(*with_open_axes(of_length(name, 1)))
    kernel_counts = set()
    for length in (1, 32, 512, 2048, 0):
        arguments = of_length(name, length)
        result = cell(*tensors_of(arguments))
        assert check.as_tuple(result)[0].shape[:2] == (2, length)
        assert_correct(name, arguments, result)
        kernel_counts.add(cache.describe()["kernels"])
    assert len(cell.compile_cache) == len(kernel_counts) == 1


@graph_mode
@pytest.mark.parametrize("name", sample(operators(), "add_layer_norm", "gated_matmul", "rope"))
def test_gradients_with_an_unknown_length(mode, name):
    arguments = of_length(name, 1)
    cell = Gradients(Call(name, arguments))
    dout = unknown(None, None, *((5,) if "w" in arguments else next(iter(arguments.values())).shape[2:]))
    cell.set_inputs(*with_open_axes(arguments), *[dout] * len(operators()[name].declaration.outputs))
    for length in (1, 5, 0):
        assert_differentiates(name, of_length(name, length), cell=cell)
    assert len(cell.compile_cache) == 1


@pytest.mark.parametrize("name", ["layer_norm", "gelu_matmul", "rope"])
def test_length_0_in_pynative_mode(name):
    assert_differentiates(name, of_length(name, 0))


@both_modes
@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("layer_norm", {"x": X, "gamma": normal(7)}, r"layer_norm: gamma has shape \(7,\)"),
        ("layer_norm", {"x": X, "epsilon": -1.0}, "epsilon is -1.0"),
        ("rms_norm", {"x": X.astype("float64")}, "x has dtype float64"),
        ("rms_norm", {"x": X, "axis": 3}, "axis is "),
        ("rms_norm", {"x": X, "gamma": 2.0}, "gamma is a "),
        ("rope", rope_inputs((2, 3, 2, 8), (5, 4), mode="full"), "mode is 'full'"),
        ("gelu_matmul", {"x": X, "w": normal(8, 5), "out_dtype": ms.float16}, "out_dtype is float16"),
    ],
)
def test_bad_arguments_are_named(mode, name, arguments, message):
    # The graph compiler keeps an exception's text, but only its built-in class.
    with pytest.raises(tbe_ops.ArgumentError if mode == ms.PYNATIVE_MODE else ValueError, match=message):
        Call(name, arguments)(*tensors_of(arguments))


@graph_mode
def test_shape_inference_refuses_what_it_can_before_the_length_is_known(mode):
    cell = Call("gelu_matmul", {"x": X, "w": X})
    with pytest.raises(ValueError, match=r"gelu_matmul: w has shape \(7, 5\)"):
        cell.compile(unknown(2, None, 8), Tensor(normal(7, 5)))


@both_modes
def test_a_position_outside_the_table_is_an_error_and_the_next_call_works(mode):
    arguments = rope_inputs((2, 3, 2, 8), (5, 4), positions=np.array([0, 5, 1]))
    with pytest.raises(RuntimeError, match="a position lies outside its table"):
        Call("rope", arguments)(*tensors_of(arguments)).asnumpy()
    arguments["positions"] = np.array([0, 4, 1])
    # A new cell, as MindSpore never again runs a graph that has failed.
    assert_correct("rope", arguments, Call("rope", arguments)(*tensors_of(arguments)))


def test_another_device_is_refused(monkeypatch):
    with pytest.raises(tbe_ops.ArgumentError, match="x is on meta"):
        fused.rms_norm(ms.mint.empty(2, 8, device="meta"))
    monkeypatch.setattr(ms, "get_context", lambda _: "GPU")  # MindSpore selects no device that is absent
    with pytest.raises(tbe_ops.ArgumentError, match="the device target is GPU"):
        fused.rms_norm(Tensor(X))


@pytest.mark.parametrize("name", framework_operators())
def test_the_ascend_registration_is_op_info_but_its_run_is_untested(name):
    declaration = framework_operators()[name].declaration
    ((op_type, entry),) = json.loads((OP_INFO / f"{declaration.stem}.json").read_text()).items()
    defaults = {attribute.name: attribute.default for attribute in declaration.attributes}
    info = nodes.registration(declaration, "Ascend", defaults)
    assert (info["op_name"], info["target"]) == (op_type, "Ascend")

    groups = [entry[key] for kind in ("input", "output") for key in entry if key.startswith(kind)]
    listed = [(item["name"], item["paramType"]) for item in info["inputs"] + info["outputs"]]
    assert listed == [(group["name"], group["paramType"]) for group in groups]
    for group, column in zip(groups, zip(*info["dtype_format"], strict=True), strict=True):
        assert ",".join(dtype for dtype, _ in column) == group["dtype"]
        assert ",".join(format for _, format in column).replace("DefaultFormat", "ND") == group["format"]
    assert [(item["name"], item["type"]) for item in info["attr"]] == [
        (key, entry[f"attr_{key}"]["type"]) for key in entry["attr"]["list"].split(",")
    ]


@pytest.mark.parametrize("name", sample(framework_operators(), "norm_grad"))
def test_mindspore_builds_the_node_for_ascend(name, monkeypatch, tmp_path):
    """MindSpore selects no device that is absent, so it is only told so. It then compiles a callback for the node."""
    get_context = ms.context.get_context
    monkeypatch.setattr(ms.context, "get_context", lambda key: "Ascend" if key == "device_target" else get_context(key))
    monkeypatch.setenv("ASCEND_OPP_PATH", str(tmp_path / "opp"))
    (tmp_path / "include" / "acl").mkdir(parents=True)
    (tmp_path / "include" / "acl" / "acl_base.h").write_text("#include <cstdint>\n")  # all that the callback uses of it
    monkeypatch.setattr(ops.Custom, "attr_dict", {})  # the CPU's registration has the same key
    declaration = framework_operators()[name].declaration
    defaults = {attribute.name: attribute.default for attribute in declaration.attributes}
    node = nodes.primitive.__wrapped__(name, "Ascend", (True,) * len(declaration.inputs), tuple(defaults.values()))
    assert node.is_ascend_c and node.attrs["custom_callback_func"].endswith(f".so:{declaration.op_type}")
    assert node.attrs["reg_op_name"] == declaration.op_type
    assert node.attrs["custom_aclop"] and node.attrs["acl_op_jit_compile"]
    assert node.attrs["pure_input_names"] == [each.name for each in declaration.inputs]
    assert {key: node.attrs[key] for key in defaults} == defaults


def test_an_attribute_that_ascends_default_backend_would_drop_is_refused(monkeypatch):
    get_context = ms.get_context
    monkeypatch.setattr(ms, "get_context", lambda key: "Ascend" if key == "device_target" else get_context(key))

    def is_refused(backend, epsilon):
        @ops.constexpr(reuse_result=False)
        def refusal():
            return nodes.refusal("rms_norm", [Layout("float32", (2, 8)), None], epsilon=epsilon) or ""

        @ms.jit(backend=backend)
        def graph(x):
            return x, refusal()

        return "passes no attributes" in graph(Tensor(X))[1]

    assert is_refused("ms_backend", 0.5)
    assert not is_refused("ms_backend", 1e-6) and not is_refused("GE", 0.5)
    assert "the device target is Ascend" in fused.patch(nn.LayerNorm((8,))).skipped[""]


@slow_in_a_graph
@pytest.mark.parametrize(("shape", "first", "first_of_parameters"), [((8,), -1, -1), ((3, 8), 1, 1), ((8,), 1, 2)])
def test_layer_norm_cells_take_the_stock_arguments_and_parameters(mode, shape, first, first_of_parameters):
    stock = nn.LayerNorm(shape, first, first_of_parameters, Tensor(normal(*shape)), Tensor(normal(*shape, seed=1)))
    plain, adding = (kind(shape, first, first_of_parameters) for kind in (fused.LayerNorm, fused.AddLayerNorm))
    for cell in (plain, adding):
        assert ms.load_param_into_net(cell, stock.parameters_dict()) == ([], [])
    x, residual = tensors_of(norm_inputs())
    y, total = adding(x, residual)
    np.testing.assert_allclose(plain(x).asnumpy(), stock(x).asnumpy(), atol=1e-5)
    np.testing.assert_allclose(y.asnumpy(), stock(x + residual).asnumpy(), atol=1e-5)
    np.testing.assert_array_equal(total.asnumpy(), (x + residual).asnumpy())


def test_gelu_dense_takes_the_stock_arguments():
    options = {"weight_init": Tensor(normal(5, 8)), "has_bias": False, "activation": "relu"}
    expected = nn.Dense(8, 5, **options)(nn.GELU(approximate=False)(Tensor(X)))
    actual = fused.GeluDense(8, 5, approximate="none", **options)(Tensor(X))
    np.testing.assert_allclose(actual.asnumpy(), expected.asnumpy(), atol=1e-5)


WIDTH, HEADS, LENGTH = 16, 2, 6


class StockRMSNorm(nn.Cell):
    def __init__(self, shape):
        super().__init__()
        self.gamma = ms.Parameter(ops.ones(shape), name="gamma")

    def construct(self, x):
        return x * ops.rsqrt((x * x).mean(-1, True) + 1e-6) * self.gamma


class StockAddRMSNorm(StockRMSNorm):
    def construct(self, x, residual):
        return super().construct(x + residual), x + residual


class StockAddLayerNorm(nn.LayerNorm):
    def construct(self, x, residual):
        return self.layer_norm(x + residual, self.gamma, self.beta)[0], x + residual


class StockGeluDense(nn.Dense):
    def construct(self, x):
        return ops.dense(ops.gelu(x, approximate="tanh"), self.weight, self.bias)


class StockRotary(nn.Cell):
    def __init__(self, size):
        super().__init__()
        self.cos, self.sin = (Tensor(table[:, None]) for table in tbe_ops.rope_tables(LENGTH, size))

    def construct(self, x):
        a, b = ops.chunk(x, 2, -1)
        return ops.concat((a * self.cos - b * self.sin, b * self.cos + a * self.sin), -1)


class Block(nn.Cell):
    def __init__(self, layer_norm, add_layer_norm, rms_norm, add_rms_norm, gelu_dense, rotary):
        super().__init__()
        self.first, self.middle, self.last = layer_norm((WIDTH,)), add_layer_norm((WIDTH,)), add_rms_norm((WIDTH,))
        self.query_norm, self.rotary = rms_norm((WIDTH // HEADS,)), rotary(WIDTH // HEADS)
        self.qkv, self.up, self.down = nn.Dense(WIDTH, 3 * WIDTH), nn.Dense(WIDTH, 32), gelu_dense(32, WIDTH)

    def construct(self, x):
        q, k, v = ops.chunk(self.qkv(self.first(x)).reshape(2, LENGTH, 3 * HEADS, -1), 3, 2)
        q, k = self.rotary(self.query_norm(q)), self.rotary(k)
        scores = ops.softmax(ops.matmul(q.transpose(0, 2, 1, 3), k.transpose(0, 2, 3, 1)))
        attended = ops.matmul(scores, v.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3).reshape(x.shape)
        y, x = self.middle(attended, x)
        return self.last(self.down(self.up(y)), x)[0]


@pytest.mark.slow
@both_modes
def test_a_transformer_block_trains_as_with_stock_layers(mode):
    ms.set_seed(0)
    stock = Block(nn.LayerNorm, StockAddLayerNorm, StockRMSNorm, StockAddRMSNorm, StockGeluDense, StockRotary)
    ours = Block(
        fused.LayerNorm, fused.AddLayerNorm, fused.RMSNorm, fused.AddRMSNorm, fused.GeluDense, fused.RotaryEmbedding
    )
    ms.save_checkpoint(stock, "stock.ckpt")
    assert ms.load_param_into_net(ours, ms.load_checkpoint("stock.ckpt")) == ([], [])
    x, target = (Tensor(normal(2, LENGTH, WIDTH, seed=seed)) for seed in (0, 1))

    def losses(block):
        step = nn.TrainOneStepCell(nn.WithLossCell(block, nn.MSELoss()), nn.SGD(block.trainable_params(), 0.2))
        return [float(step(x, target)) for _ in range(10)]

    expected = losses(stock)
    assert expected[-1] < 0.6 * expected[0]
    np.testing.assert_allclose(losses(ours), expected, rtol=1e-4)


@pytest.mark.parametrize("name", sample(["layer_norm", "rms_norm", "gelu_matmul", "rope"], "layer_norm"))
def test_the_benchmark_compares_calls_that_agree(name):
    arguments = of_length(name, 3)
    calls = contenders(name, arguments)
    assert list(calls) == ["in graph", "stock"]
    for call in calls.values():
        np.testing.assert_allclose(np.asarray(call()), getattr(tbe_ops, name)(**arguments), atol=1e-4)
