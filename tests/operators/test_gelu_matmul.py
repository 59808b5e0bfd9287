import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_correct, assert_identical, assert_refused, assert_within_twice_torch, call, check_cases

import tbe_ops as ops
from tbe_ops.core.cases import DTYPES
from tbe_ops.operators.products.cases import product_case
from tbe_ops.operators.products.reference import gelu

NAME = "gelu_matmul"


def ones(*shape, dtype="float16"):
    return np.ones(shape, dtype)


def gelu_of(values, approximate):
    """The kernel's GELU alone: a product with the 1×1 identity."""
    one = ones(1, 1, dtype=values.dtype)
    return ops.gelu_matmul(values[:, None], one, approximate=approximate)[:, 0]


@check_cases("gelu_matmul")
def test_check_cases(arguments):
    assert_correct(NAME, arguments)


@pytest.mark.parametrize(
    ("dtype", "approximate", "transpose_w"),
    [("float16", "tanh", False), ("bfloat16", "none", True), ("float32", "tanh", False), ("float32", "none", True)],
)
@given(
    m=st.integers(0, 9) | st.integers(0, 200),
    k=st.integers(1, 40) | st.integers(1, 700),
    n=st.integers(3, 40) | st.integers(3, 300),
    seed=st.integers(0, 999),
)
def test_any_shape(dtype, approximate, transpose_w, m, k, n, seed):
    assert_correct(NAME, product_case((m, k, n), dtype, approximate, transpose_w=transpose_w, seed=seed).arguments)


@pytest.mark.parametrize("transpose_w", [False, True])
@pytest.mark.parametrize(("k", "n"), [(32, 48), (21, 70)])
def test_fractal_weights(k, n, transpose_w):
    for m in (0, 1, 5, 70):
        assert_correct(
            NAME, product_case((m, k, n), "float16", "tanh", "FRACTAL_NZ", transpose_w=transpose_w).arguments
        )


@pytest.mark.parametrize(
    "shape", [(40, 24), (2, 3, 40, 24), (2, 0, 3, 40, 24), (50, 40, 1), (5, 40, 0), (5, 11008, 70)]
)
def test_leading_axes_and_extreme_sizes(shape):
    assert assert_correct(NAME, product_case(shape, "float16").arguments).shape == (*shape[:-2], shape[-1])


@pytest.mark.parametrize("m", [1, 40])
def test_an_empty_sum_leaves_the_bias(m):
    arguments = product_case((m, 0, 24), "float16").arguments
    assert_identical(call(NAME, arguments), np.tile(arguments["bias"], (m, 1)))


def test_bias_is_optional_or_float32():
    arguments = product_case((20, 40, 24), "float16").arguments
    assert_correct(NAME, arguments, bias=None)
    assert_correct(NAME, arguments, bias=arguments["bias"].astype("float32") / 3)


@pytest.mark.parametrize("m", [1, 40])
def test_gelu_is_rounded_to_the_input_dtype_and_summed_in_float32(m):
    x, w = ones(m, 4096), ones(4096, 8)
    y = ops.gelu_matmul(x, w, out_dtype="float32")
    # Every partial sum of this one float16 value is exact in float32.
    assert_identical(y, np.full((m, 8), 4096 * float(gelu(x[0, :1], "tanh").astype("float16")[0]), "float32"))


@pytest.mark.parametrize("approximate", ["tanh", "none", "sigmoid"])
def test_gelu_of_every_finite_float16_is_within_one_step(approximate):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)]
    expected = gelu(values, approximate)
    step = np.maximum(np.abs(expected) * 2.0**-10, 2.0**-24)
    assert (np.abs(gelu_of(values, approximate) - expected) <= step).all()


@pytest.mark.parametrize(("approximate", "end"), [("tanh", 9), ("none", 9), ("sigmoid", 50)])
def test_float32_gelu_is_relatively_accurate_in_both_tails(approximate, end):
    values = np.concatenate([np.linspace(-end, 12, 4001), np.geomspace(1e-30, 3e38, 200)]).astype("float32")
    np.testing.assert_allclose(gelu_of(values, approximate), gelu(values, approximate), rtol=2.0**-13)
    far = -np.geomspace(end + 6, 3e38, 200).astype("float32")
    np.testing.assert_allclose(gelu_of(far, approximate), 0, atol=1e-37)


@pytest.mark.parametrize("m", [2, 40])
def test_a_nan_spoils_only_its_own_row(m):
    arguments = product_case((m, 40, 24), "float16").arguments
    arguments["x"][1, 7] = np.nan
    assert np.isnan(assert_correct(NAME, arguments)[1]).all()


def test_a_weight_changed_in_place_is_seen():
    arguments = product_case((40, 40, 24), "float16").arguments
    assert_correct(NAME, arguments)
    arguments["w"][3] += 1
    assert_correct(NAME, arguments)


@pytest.mark.parametrize("m", [1, 128])
@pytest.mark.parametrize("dtype", DTYPES)
def test_error_is_at_most_twice_pytorchs(dtype, m):
    def in_torch(x, w, bias, approximate, **_):
        import torch

        return torch.addmm(bias, torch.nn.functional.gelu(x, approximate=approximate), w)

    assert_within_twice_torch(NAME, product_case((m, 3072, 768), dtype).arguments, in_torch)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"w": ones(7, 6)}, ["w", "7", "8"]),
        ({"transpose_w": True}, ["w", "6", "8"]),
        ({"transpose_w": "no"}, ["transpose_w", "no"]),
        ({"w": ones(8)}, ["w", "(8,)"]),
        ({"w": ones(2, 8, 6)}, ["w", "(2, 8, 6)"]),
        ({"w": ones(8, 6, dtype="float32")}, ["w", "float32"]),
        ({"w": None}, ["w"]),
        ({"x": ones()}, ["x"]),
        ({"bias": ones(5)}, ["bias", "5", "6"]),
        ({"bias": ones(6, dtype="bfloat16")}, ["bias", "bfloat16"]),
        ({"approximate": "erf"}, ["approximate", "erf", "tanh", "none"]),
        ({"out_dtype": "int8"}, ["out_dtype", "int8"]),
        ({"out_dtype": "no such dtype"}, ["out_dtype", "no such dtype"]),
        ({"out_dtype": "bfloat16"}, ["bfloat16"]),
    ],
)
def test_bad_arguments_are_refused(changes, words):
    assert_refused(NAME, product_case((4, 8, 6), "float16").arguments, changes, words)


def test_out_may_not_be_x():
    arguments = product_case((8, 8, 8), "float16").arguments
    for out in (arguments["x"], arguments["x"][::-1]):
        assert_refused(NAME, arguments, {"out": out}, ["out", "x"])
