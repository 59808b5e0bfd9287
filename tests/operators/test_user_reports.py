"""Faults that users of other operator libraries have reported, each with its published check and its whole kind."""

import mmap

import numpy as np
import pytest
from support import VIEWS, assert_correct, assert_identical, assert_refused, call, compilations

import tbe_ops as ops
from tbe_ops.core.cases import DTYPES, stored
from tbe_ops.operators.judging import as_tuple, logical
from tbe_ops.operators.products.cases import product_case
from tbe_ops.operators.rope.cases import rope_case

LAYER_NORMS = ["layer_norm", "add_layer_norm"]
RMS_NORMS = ["rms_norm", "add_rms_norm"]
every_norm = pytest.mark.parametrize("name", LAYER_NORMS + RMS_NORMS)


def norm(name, x, format="ND", ori_format="ND", fill=np.nan, **arguments):
    """y of a norm, checked against float64. An add form gets a residual of zeros."""
    arguments["x"] = stored(x, format, ori_format, fill)
    if name.startswith("add_"):
        arguments["residual"] = stored(np.zeros_like(x), format, ori_format, fill)
    return logical(as_tuple(assert_correct(name, arguments))[0])


def assert_close(actual, expected):
    """`expected` is given to four decimals, and float16 holds about three."""
    tolerance = 1e-3 if actual.dtype == np.float16 else 1e-4
    np.testing.assert_allclose(actual.astype(np.float64).ravel(), expected, rtol=0, atol=tolerance)


def quarter_turn(values, dtype="float32", **attributes):
    pairs = attributes.get("rotary_dim", len(values)) // 2
    cos, sin = np.zeros((1, pairs), "float32"), np.ones((1, pairs), "float32")
    return ops.rope(np.array(values, dtype).reshape(1, 1, 1, -1), cos, sin, **attributes).ravel().tolist()


@every_norm
def test_float16_squares_do_not_overflow_or_vanish(name):
    assert_close(norm(name, np.array([[300, -300, 400, -400]], "float16")), [0.8485, -0.8485, 1.1314, -1.1314])
    assert_close(norm(name, np.tile(np.float16([65504, -65504]), (1, 4096))), [1, -1] * 4096)
    assert_close(norm(name, np.tile(np.float16([1e-4, -1e-4]), (1, 50)), epsilon=1e-14), [1, -1] * 50)


@every_norm
def test_zero_rows_with_a_tiny_epsilon_give_no_nan(name):
    assert not norm(name, np.zeros((3, 100), "float16"), epsilon=1e-12).any()


@pytest.mark.parametrize("name", LAYER_NORMS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 7, 1000, 16385])
def test_constant_rows_give_exactly_beta(name, dtype, width):
    x = np.repeat(np.array([0, 0.1, -3.3, 1234.567]).astype(dtype).reshape(1, 4, 1), width, axis=2)
    gamma, beta = np.ones(width, dtype), np.linspace(-1, 1, width).astype(dtype)
    assert_identical(norm(name, x, gamma=gamma, beta=beta, epsilon=1e-12), np.broadcast_to(beta, x.shape))


@pytest.mark.parametrize("name", LAYER_NORMS)
@pytest.mark.parametrize("repeats", [1, 4096, 100003])
def test_a_large_mean_does_not_cancel(name, repeats):
    x = np.tile(np.float32([40000, 40001, 40002, 40003]), (1, repeats))
    assert_close(norm(name, x), [-1.3416, -0.4472, 0.4472, 1.3416] * repeats)


@pytest.mark.parametrize("name", LAYER_NORMS)
@pytest.mark.parametrize("first", [0.0, 40000.0, 1e6])
def test_a_wide_row_is_accurate_whatever_its_first_value(name, first):
    x = np.random.default_rng(0).normal([[0], [40000]], 2, (2, 16384)).astype("float32")
    x[:, 0] = first
    for row in x:
        norm(name, row[None])


def test_a_large_mean_does_not_cancel_across_padded_channels():
    x = np.random.default_rng(0).normal(40000, 2, (2, 19, 30, 30)).astype("float32")
    norm("layer_norm", x, "NC1HWC0", "NCHW", axis=(1, 2, 3))


@pytest.mark.parametrize("approximate", ["tanh", "none"])
def test_gelu_is_finite_in_both_tails(approximate):
    x = np.float16([[10.5, -13.25, 300, -300, 60000]])
    for rows in (1, 40):
        y = ops.gelu_matmul(np.repeat(x, rows, 0), np.eye(5, dtype="float16"), approximate=approximate)
        assert y.tolist() == [[10.5, 0, 300, 0, 60000]] * rows


@pytest.mark.parametrize(("approximate", "expected"), [("none", -0.0040497), ("tanh", -0.0036374)])
def test_the_gelu_forms_are_distinct(approximate, expected):
    for rows in (1, 40):
        y = ops.gelu_matmul(np.full((rows, 1), -3, "float32"), np.ones((1, 1), "float32"), approximate=approximate)
        np.testing.assert_allclose(y, expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("fill", [0, -42, np.nan, np.inf])
@pytest.mark.parametrize(
    ("shape", "format", "ori_format", "axis"),
    [((1, 3, 1, 1), "NC1HWC0", "NCHW", 1), ((1, 1, 1, 3), "NC1HWC0", "NHWC", 3), ((1, 3), "FRACTAL_NZ", "ND", 1)],
)
def test_padding_is_neither_counted_nor_read(shape, format, ori_format, axis, fill):
    x = np.float32([1, 2, 3]).reshape(shape)
    assert_close(norm("layer_norm", x, format, ori_format, fill, axis=axis), [-1.2247, 0, 1.2247])
    assert_close(norm("rms_norm", x, format, ori_format, fill, axis=axis), [0.4629, 0.9258, 1.3887])


@every_norm
def test_widths_that_fill_no_vector(name):
    for width in range(1, 131):
        norm(name, np.arange(3 * width, dtype="float16").reshape(3, width))


def test_views_are_read_through_their_strides():
    a = np.float32([[1, 2, 3, 4], [5, 6, 7, 8]])
    assert_close(ops.rms_norm(a[:, :2])[1], [0.9054, 1.0864])
    assert_close(ops.rms_norm(a.T)[0], [0.2774, 1.3868])


@pytest.mark.parametrize("view", VIEWS)
def test_formatted_tensors_and_positions_may_be_views(view):
    x = stored(np.float32([1, 2, 3, 7, 5, 4]).reshape(2, 3), "FRACTAL_NZ")
    assert_correct("rms_norm", {"x": ops.Tensor(VIEWS[view](x.data), x.format, x.ori_shape, x.ori_format)})
    arguments = rope_case((2, 5, 3, 8), "float16", rows="positions [B, S]").arguments
    assert_correct("rope", arguments, positions=VIEWS[view](arguments["positions"]))


@every_norm
@pytest.mark.parametrize("shape", [(1, 0, 10), (0, 4, 10), (0, 0, 10), (2, 3, 0)])
def test_an_empty_batch_gives_an_empty_result(name, shape):
    assert norm(name, np.empty(shape, "float16")).shape == shape


def test_an_empty_batch_gives_an_empty_product_and_rotation():
    assert call("gelu_matmul", product_case((0, 10, 6), "float16").arguments).shape == (0, 6)
    for shape in [(0, 5, 3, 8), (2, 0, 3, 8), (2, 5, 0, 8)]:
        assert call("rope", rope_case(shape, "float16").arguments).shape == shape


def test_a_row_stride_beyond_32_bits():
    # Only the two pages that are touched take memory.
    memory = np.frombuffer(mmap.mmap(-1, 2 * (2**31 + 4096), flags=mmap.MAP_PRIVATE), "float16")
    x = np.lib.stride_tricks.as_strided(memory, (2, 2), (2 * 2147487488, 2))
    x[:] = [[4, 3], [3, 4]]
    assert_close(ops.rms_norm(x), [1.1314, 0.8485, 0.8485, 1.1314])


@pytest.mark.slow
def test_rows_beyond_2_to_the_31_elements():
    x = np.zeros((2**23 + 16, 256), "float16")  # 4 GiB
    x[-1] = [3, 4] * 128
    ops.rms_norm(x, out=x)
    assert_close(x[-1], [0.8485, 1.1314] * 128)
    assert not x[:32].any() and not x[-32:-1].any()


@pytest.mark.parametrize("name", RMS_NORMS)
def test_rms_norm_needs_no_weight(name):
    assert_close(norm(name, np.float32([3, 4])), [0.8485, 1.1314])


def test_rope_pairs_halves_or_neighbours_as_asked():
    assert quarter_turn([1, 2, 3, 4], mode="half") == [-3, -4, 1, 2]
    assert quarter_turn([1, 2, 3, 4], mode="interleaved") == [-2, 1, -4, 3]


def test_rope_rotates_only_rotary_dim_elements():
    assert quarter_turn([1, 2, 3, 4, 5, 6], rotary_dim=4) == [-3, -4, 1, 2, 5, 6]
    assert quarter_turn([1, 2, 3, 4, 5, np.inf], rotary_dim=4, mode="interleaved") == [-2, 1, -4, 3, 5, np.inf]


def test_one_kernel_serves_changing_shapes():
    short = np.float32([[3, 4]])
    assert_close(norm("rms_norm", short), [0.8485, 1.1314])
    before = compilations()
    norm("rms_norm", np.random.default_rng(0).normal(size=(41, 513)).astype("float32"))
    assert_close(norm("rms_norm", short), [0.8485, 1.1314])
    assert compilations() == before


@pytest.mark.parametrize(("layout", "shape"), [("BSND", (1, 9, 2, 8)), ("BNSD", (1, 2, 9, 8))])
def test_a_table_shorter_than_the_sequence_is_refused_with_both_shapes(layout, shape):
    cos, sin = ops.rope_tables(8, 8)
    arguments = {"x": np.ones(shape, "float32"), "cos": cos, "sin": sin, "layout": layout}
    assert_refused("rope", arguments, {}, ["cos", "(8, 4)", str(shape)])
