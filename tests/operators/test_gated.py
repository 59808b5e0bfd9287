import numpy as np
import onnx
import onnxruntime
import pytest
from support import assert_correct, assert_identical, assert_refused, assert_within_twice_torch, call, check_cases

import tbe_ops as ops
from tbe_ops.core.cases import DTYPES
from tbe_ops.operators.judging import judge
from tbe_ops.operators.products.cases import gated_case, gated_product_case, product_case
from tbe_ops.operators.products.reference import activate
from tbe_ops.operators.registry import operators
from tbe_ops.patterns import TensorType
from tbe_ops.patterns.onnx.body import Body


@check_cases("gated_activation")
def test_the_activations_check_cases(arguments):
    assert_correct("gated_activation", arguments)


@check_cases("gated_matmul")
def test_the_products_check_cases(arguments):
    assert_correct("gated_matmul", arguments)


@pytest.mark.parametrize("backend", ["cpu", "sim"])
def test_the_activation_takes_any_shape(backend):
    for shape in [(), (1,), (33,), (0, 5), (2, 1, 3, 1, 17)]:
        arguments = gated_case(shape, "float16").arguments
        y = call("gated_activation", arguments, backend=backend)
        assert judge(operators()["gated_activation"], arguments, y).faults == ()


@pytest.mark.parametrize(("activation", "end"), [("silu", 87), ("gelu", 12), ("gelu_tanh", 9)])
def test_the_activation_is_relatively_accurate_in_both_tails(activation, end):
    far = np.geomspace(end + 6, 3e38, 200)
    gate = np.concatenate(
        [np.linspace(-end, 120, 4001), np.geomspace(1e-30, 3e38, 200), -far, [np.inf, -np.inf, np.nan]]
    )
    gate = gate.astype("float32")
    y = ops.gated_activation(gate, np.ones_like(gate), activation=activation)
    np.testing.assert_allclose(y, activate(gate, activation), rtol=2.0**-15, atol=2e-38)


def test_the_activation_is_rounded_only_after_up_has_scaled_it():
    gate, up = np.float16([-20, 60000]), np.float16([60000, 1e-4])  # SiLU(−20) alone is under float16's range
    assert_identical(ops.gated_activation(gate, up), (activate(gate, "silu") * up).astype("float16"))


def test_out_may_be_up():
    arguments = gated_case((5, 70), "float16").arguments
    expected = call("gated_activation", arguments)
    assert_identical(call("gated_activation", arguments, out=arguments["up"]), expected)


@pytest.mark.parametrize("m", [1, 40])
def test_the_products_left_factor_is_the_activations_result(m):
    arguments = gated_case((m, 70), "float16").arguments
    y = call("gated_matmul", arguments, w=np.eye(70, dtype="float16"), out_dtype="float32")
    assert_identical(y, call("gated_activation", arguments).astype("float32"))


@pytest.mark.parametrize("shape", [(40, 24), (2, 3, 40, 24), (2, 0, 40, 24), (5, 0, 24), (5, 40, 0), (5, 11008, 70)])
def test_the_product_takes_leading_axes_and_extreme_sizes(shape):
    assert_correct("gated_matmul", gated_product_case(shape, "float16").arguments)


@pytest.mark.parametrize("dtype", DTYPES)
def test_error_is_at_most_twice_pytorchs(dtype):
    def in_torch(gate, up, activation, w=None, bias=None, **_):
        import torch

        left = torch.nn.functional.silu(gate) * up
        return left if w is None else torch.addmm(bias, left, w)

    assert_within_twice_torch("gated_activation", gated_case((32, 1536), dtype).arguments, in_torch)
    assert_within_twice_torch("gated_matmul", gated_product_case((32, 1536, 96), dtype).arguments, in_torch)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        *(("gated_activation", gated_case((3, 20), "float32", form)) for form in ("silu", "gelu", "gelu_tanh")),
        ("gated_matmul", gated_product_case((3, 20, 7), "float32", transpose_w=True)),
        ("gelu_matmul", product_case((3, 20, 7), "float32", "sigmoid")),
    ],
    ids=lambda value: getattr(value, "label", value),
)
def test_the_onnx_function_gives_the_operators_result(name, case):
    arrays = {key: value for key, value in case.arguments.items() if isinstance(value, np.ndarray)}
    body, types = Body(17), {key: TensorType("float32", array.shape) for key, array in arrays.items()}
    (y,) = getattr(operators()[name].part("onnx_function"), name)(
        body, {key: key for key in arrays}, types, case.arguments
    )
    *inputs, output = (onnx.helper.make_tensor_value_info(key, onnx.TensorProto.FLOAT, None) for key in (*arrays, y))
    graph = onnx.helper.make_graph(body.nodes, name, inputs, [output])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8)
    (result,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, arrays)
    np.testing.assert_allclose(result, call(name, case.arguments), atol=1e-5)


@pytest.mark.parametrize("name", ["gated_activation", "gated_matmul"])
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"up": np.ones((1, 8), "float16")}, ["up", "(1, 8)", "(4, 8)"]),
        ({"up": np.ones((4, 8), "float32")}, ["up", "float32", "float16"]),
        ({"up": None}, ["up"]),
        ({"gate": ops.to_format(np.ones((4, 8), "float16"), "FRACTAL_NZ")}, ["gate", "FRACTAL_NZ"]),
        ({"activation": "relu"}, ["activation", "relu", "silu", "gelu_tanh"]),
    ],
)
def test_bad_arguments_are_refused(name, changes, words):
    case = gated_product_case((4, 8, 6), "float16") if name == "gated_matmul" else gated_case((4, 8), "float16")
    assert_refused(name, case.arguments, changes, words)
