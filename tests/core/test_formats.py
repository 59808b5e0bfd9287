import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import VIEWS, assert_identical, to_torch

import tbe_ops as ops
from tbe_ops.core.cases import DTYPES, normal, stored

lengths = st.integers(0, 4) | st.sampled_from([15, 16, 17, 35])


def blocks(length):
    return -(-length // 16)


def values(shape, dtype="float16"):
    return normal(np.random.default_rng(0), shape, dtype)


@pytest.mark.parametrize("ori_format", ["NCHW", "NHWC"])
@given(shape=st.tuples(lengths, lengths, lengths, lengths), dtype=st.sampled_from(DTYPES))
def test_nc1hwc0_places_each_element_and_pads_with_zeros(ori_format, shape, dtype):
    x = values(shape, dtype)
    order = [ori_format.index(letter) for letter in "NCHW"]
    batch, channels, height, width = (shape[index] for index in order)
    n, c, h, w = np.indices(shape)[order]
    expected = np.zeros((batch, blocks(channels), height, width, 16), dtype)
    expected[n, c // 16, h, w, c % 16] = x

    tensor = ops.to_format(x, "NC1HWC0", ori_format=ori_format)
    assert (tensor.format, tensor.ori_shape, tensor.ori_format) == ("NC1HWC0", shape, ori_format)
    assert_identical(tensor.data, expected)
    assert_identical(ops.to_nd(stored(x, "NC1HWC0", ori_format)), x)


@given(shape=st.lists(lengths, min_size=2, max_size=4).map(tuple), dtype=st.sampled_from(DTYPES))
def test_fractal_nz_places_each_element_and_pads_with_zeros(shape, dtype):
    x = values(shape, dtype)
    row, column = np.indices(shape[-2:])
    expected = np.zeros((*shape[:-2], blocks(shape[-1]), blocks(shape[-2]), 16, 16), dtype)
    expected[..., column // 16, row // 16, row % 16, column % 16] = x

    tensor = ops.to_format(x, "FRACTAL_NZ")
    assert (tensor.format, tensor.ori_shape) == ("FRACTAL_NZ", shape)
    assert_identical(tensor.data, expected)
    assert_identical(ops.to_nd(stored(x, "FRACTAL_NZ")), x)


@pytest.mark.parametrize("format", ["ND", "NCHW", "NHWC"])
def test_plain_formats_keep_the_array(format):
    x = values((2, 3, 4, 5))
    tensor = ops.to_format(x, format, ori_format=format)
    assert_identical(tensor.data, x)
    assert_identical(ops.to_nd(tensor), x)


def test_nchw_and_nhwc_are_transposed_into_each_other():
    x = values((2, 3, 4, 5))
    for format, ori_format, order in [("NHWC", "NCHW", (0, 2, 3, 1)), ("NCHW", "NHWC", (0, 3, 1, 2))]:
        tensor = ops.to_format(x, format, ori_format=ori_format)
        assert_identical(tensor.data, x.transpose(order))
        assert_identical(ops.to_nd(tensor), x)


@pytest.mark.parametrize("view", [*VIEWS.values(), to_torch], ids=[*VIEWS, "dlpack"])
def test_any_input_converts(view):
    x = values((2, 19, 4, 5))
    assert_identical(ops.to_format(view(x), "FRACTAL_NZ"), ops.to_format(x, "FRACTAL_NZ"))


def test_a_tensor_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        ops.to_format(values((3, 4)), "FRACTAL_NZ").ori_shape = (300, 400)


@pytest.mark.parametrize(
    ("shape", "format", "ori_format", "message"),
    [
        ((2, 3, 4, 5), "FRACTAL_Z", "NCHW", "FRACTAL_Z.*FRACTAL_NZ|FRACTAL_NZ.*FRACTAL_Z"),
        ((2, 3, 4, 5), "NC1HWC0", "HWCN", "HWCN"),
        ((2, 3, 4, 5), "NC1HWC0", "ND", "NCHW"),
        ((3, 4, 5), "NC1HWC0", "NCHW", r"\(3, 4, 5\)"),
        ((5,), "FRACTAL_NZ", "ND", r"\(5,\)"),
    ],
)
def test_impossible_conversions_are_refused(shape, format, ori_format, message):
    with pytest.raises(ops.ArgumentError, match=message):
        ops.to_format(values(shape), format, ori_format=ori_format)


@pytest.mark.parametrize(
    "fields",
    [
        ("NC1HWC0", (2, 17, 4, 5), "NCHW"),
        ("NC1HWC0", (200, 3, 4, 5), "NCHW"),
        ("NC1HWC0", (2, 3, 4, 5), "NHWC"),
        ("NC1HWC0", (2, 3, 4), "NCHW"),
        ("FRACTAL_NZ", (2, 3, 4, 5), "ND"),
        ("NDC1HWC0", (2, 3, 4, 5), "NCHW"),
    ],
)
def test_a_tensor_that_misdescribes_its_data_is_refused(fields):
    with pytest.raises(ops.ArgumentError):
        ops.Tensor(values((2, 1, 4, 5, 16)), *fields)
