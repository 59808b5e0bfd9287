"""The rule must pass a correctly rounded result and reject the faults that such operators really have."""

import functools

import numpy as np
import pytest

from tbe_ops.core.accuracy import THRESHOLD, measure
from tbe_ops.core.cases import DTYPES, normal
from tbe_ops.operators.norms import reference
from tbe_ops.operators.products.cases import product_case
from tbe_ops.operators.products.reference import gelu, gelu_matmul

layer_norm = functools.partial(reference.layer_norm, gamma=None, beta=None, axis=-1, epsilon=1e-5)


def rows(dtype, width=1000, mean=0.0):
    return normal(np.random.default_rng(0), (16, width), dtype, mean, 2.0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [1e-42, 1e-7, 1e-3, 1.0, 1e3, 1e5])
def test_correct_rounding_passes_from_underflow_to_overflow(dtype, scale):
    expected = rows("float64") * scale
    with np.errstate(over="ignore"):
        rounded = expected.astype(dtype)
    assert measure(rounded, expected).faults == ()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_plain_float32_layer_norm_passes(dtype):
    x = rows(dtype)
    centred = x.astype("float32") - x.astype("float32").mean(-1, keepdims=True)
    y = centred / np.sqrt(centred.var(-1, keepdims=True) + np.float32(1e-5))
    assert measure(y.astype(dtype), layer_norm(x)).faults == ()


@pytest.mark.parametrize(("dtype", "mean"), [("float16", 5), ("float16", 300), ("float32", 0)])
def test_statistics_rounded_to_float16_fail(dtype, mean):
    x = rows(dtype, mean=mean)
    wide = x.astype("float64")
    centre, variance = (each(wide, -1, keepdims=True).astype("float16").astype("float64") for each in (np.mean, np.var))
    assert measure(((wide - centre) / np.sqrt(variance + 1e-5)).astype(dtype), layer_norm(x)).faults


def test_a_large_mean_rounded_to_float32_fails():
    x = rows("float32", 16384, mean=40000)
    centred = x - x.mean(-1, keepdims=True)
    assert measure(centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + 1e-5), layer_norm(x)).faults


@pytest.mark.parametrize("dtype", DTYPES)
def test_counted_padding_fails(dtype):
    x = rows(dtype, 29)
    assert measure(layer_norm(np.pad(x, [(0, 0), (0, 3)]))[:, :29].astype(dtype), layer_norm(x)).faults


def test_the_unbiased_variance_fails_in_float32():
    expected = layer_norm(rows("float32", 16384))
    assert measure((expected * np.sqrt(16383 / 16384)).astype("float32"), expected).faults


def test_the_other_gelu_form_fails_in_float32():
    arguments = product_case((16, 512, 64), "float32").arguments
    other = gelu_matmul(**arguments | {"approximate": "none"}).astype("float32")
    assert measure(other, gelu_matmul(**arguments), product_dtype="float32").faults


def test_a_product_summed_in_float16_fails():
    arguments = product_case((4, 4096, 16), "float16").arguments | {"bias": None}
    terms = gelu(arguments["x"], "tanh").astype("float16")[:, :, None] * arguments["w"]
    y = np.cumsum(terms, axis=1, dtype="float16")[:, -1]
    assert measure(y, gelu_matmul(**arguments), product_dtype="float16").faults


def test_a_product_is_judged_by_its_coarsest_dtype():
    expected = rows("float64")
    rounded = expected.astype("float16")
    assert measure(rounded.astype("float32"), expected, product_dtype="float16").faults == ()
    assert measure(rounded.astype("float32"), expected, product_dtype="float32").faults
    assert measure(rounded, expected, product_dtype="float32").mean_limit == THRESHOLD["float16"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("product", [False, True])
@pytest.mark.parametrize("wrong", [np.nan, np.inf, -np.inf, 0.0, 1.2])
def test_one_wrong_element_fails(dtype, product, wrong):
    expected = rows("float64") / 2
    expected[3, 5] = 1.0
    actual = expected.astype(dtype)
    actual[3, 5] = wrong
    assert measure(actual, expected, product_dtype=dtype if product else None).faults


def test_a_nan_is_required_where_the_reference_has_one():
    expected = np.array([1.0, np.nan, np.inf])
    assert measure(expected.astype("float16"), expected).faults == ()
    assert measure(np.array([1.0, 0.0, np.inf], "float16"), expected).faults
    assert measure(np.array([1.0, np.nan, -np.inf], "float16"), expected).faults


def test_the_floor_follows_the_scale_of_the_output():
    expected = rows("float64") * 1e-9
    assert measure(np.zeros_like(expected, "float32"), expected).faults
    assert measure(np.full(4, 1e-9, "float32"), np.zeros(4)).faults


def test_shapes_must_agree():
    assert measure(np.ones((1, 4), "float32"), np.ones((3, 4))).faults == ("shape (1, 4), not (3, 4)",)
    assert measure(np.ones((0, 4), "float32"), np.ones((0, 4))).faults == ()
