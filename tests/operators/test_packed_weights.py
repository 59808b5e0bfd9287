import copy
import dataclasses
import pickle

import numpy as np
import pytest
from support import assert_correct, assert_identical

import tbe_ops as ops
from tbe_ops.core.cases import DTYPES
from tbe_ops.operators.products.cases import product_case


def operands(m, k, n, dtype="float16"):
    arguments = product_case((m, k, n), dtype).arguments
    return arguments["x"], arguments["w"], arguments["bias"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_packed_weight_gives_the_bits_of_the_plain_one(dtype):
    for k in (0, 5, 256, 1100):
        x, w, bias = operands(131, k, 203, dtype)
        packed = ops.pack_weight(w)
        for m in (0, 1, 10, 11, 16, 40, 131):  # streamed, read in place, and widened first
            assert_identical(ops.gelu_matmul(x[:m], packed, bias), ops.gelu_matmul(x[:m], w, bias))
    assert_correct("gelu_matmul", {"x": x, "w": packed, "bias": bias})


def test_a_gated_product_takes_it_too():
    gate, w, bias = operands(20, 300, 24)
    up, packed = gate[::-1], ops.pack_weight(w.T, transpose_w=True)
    assert_identical(ops.gated_matmul(gate, up, packed, bias, transpose_w=True), ops.gated_matmul(gate, up, w, bias))


def test_a_square_weight_is_never_transposed_twice_or_by_mistake():
    x, w, bias = operands(20, 24, 24)
    expected, packed = ops.gelu_matmul(x, w, bias), ops.pack_weight(w.T.copy(), transpose_w=True)
    for again in (False, True, np.True_):
        assert_identical(ops.gelu_matmul(x, packed, bias, transpose_w=again), expected)
    with pytest.raises(ops.ArgumentError, match="packed without it"):
        ops.gelu_matmul(x, ops.pack_weight(w), bias, transpose_w=True)
    with pytest.raises(ops.ArgumentError, match="transpose_w"):
        ops.gelu_matmul(x, packed, bias, transpose_w=1)


@pytest.mark.parametrize(
    "duplicate", [lambda same: same, copy.deepcopy, dataclasses.replace, lambda w: pickle.loads(pickle.dumps(w))]
)
def test_it_is_a_copy_that_cannot_change(duplicate):
    x, w, bias = operands(20, 32, 24)
    expected, values = ops.gelu_matmul(x, w, bias), w.copy()
    packed = duplicate(ops.pack_weight(w.T, transpose_w=True))
    w += 1
    with pytest.raises(ValueError, match="read-only"):
        packed.data[...] = 0
    with pytest.raises(ValueError, match="WRITEABLE"):
        packed.data.flags.writeable = True
    assert packed.data.ctypes.data % 64 == 0
    assert_identical(ops.to_nd(packed), values)
    assert_identical(ops.gelu_matmul(x, packed, bias, transpose_w=True), expected)


def test_any_kind_of_matrix_is_packed():
    _, w, _ = operands(1, 21, 24)
    for given in (w.astype(">f2"), np.asfortranarray(w), ops.to_format(w, "FRACTAL_NZ")):
        assert_identical(ops.to_nd(ops.pack_weight(given)), w)


def test_the_simulator_takes_it():
    x, w, bias = operands(5, 40, 24)
    packed = ops.pack_weight(w.T, transpose_w=True)
    assert_identical(ops.gelu_matmul(x, packed, bias, backend="sim"), ops.gelu_matmul(x, w, bias, backend="sim"))


@pytest.mark.parametrize(
    ("w", "transpose_w", "words"),
    [
        (np.ones(4, "float32"), False, r"\(4,\).*matrix"),
        (np.ones((2, 4, 4), "float32"), False, "matrix"),
        (np.ones((4, 4)), False, "float64.*float32"),
        ([[1.0]], False, "w is a list"),
        (np.ma.ones((4, 4), "float32"), False, r"pass w\.filled"),
        (np.ones((4, 4), "float32"), "yes", "transpose_w is 'yes'"),
        (ops.pack_weight(np.ones((4, 4), "float32")), False, "packed already"),
    ],
)
def test_what_cannot_be_packed_is_refused(w, transpose_w, words):
    with pytest.raises(ops.ArgumentError, match=f"pack_weight: .*{words}"):
        ops.pack_weight(w, transpose_w=transpose_w)


def test_a_packed_weight_that_does_not_fit_is_refused():
    x, w, _ = operands(4, 21, 24)
    packed = ops.pack_weight(w)
    ops.gelu_matmul(x, packed)
    with pytest.raises(ops.ArgumentError, match="22"):  # which has the same padded storage
        ops.gelu_matmul(x, ops.pack_weight(np.ones((22, 24), "float16")))
    with pytest.raises(ops.ArgumentError, match="w has dtype float16"):
        ops.gelu_matmul(x.astype("float32"), packed)
    with pytest.raises(ops.ArgumentError, match="x is in FRACTAL_NZ"):
        ops.gelu_matmul(packed, w.T)
