"""Views whose memory is not what it seems, a tiny epsilon, and the remedies that refusals give."""

import dataclasses
import itertools
import re

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import tbe_ops as ops
import tbe_ops.torch as fused
from tbe_ops.core.arrays import overlaps_itself

X = np.random.default_rng(0).normal(size=(3, 8)).astype("float32")
NORMS = ("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm")


def negated(array, dtype=torch.float32):
    """The same values, stored with the other sign."""
    return torch._neg_view(-torch.from_numpy(array).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("module", [ops, fused])
def test_a_lazily_negated_input_keeps_its_sign(module, dtype):
    lazy = [negated(array, dtype) for array in (X, X[::-1].copy(), X[0])]
    plain = [tensor.resolve_neg() for tensor in lazy]
    for place in range(3):
        given = [*plain[:place], lazy[place], *plain[place + 1 :]]
        for actual, expected in zip(module.add_rms_norm(*given), module.add_rms_norm(*plain), strict=True):
            assert (actual == expected).all()


def test_conversions_resolve_a_lazy_view():
    imaginary = torch.complex(torch.zeros(3, 8), -torch.from_numpy(X)).conj().imag
    for tensor in (imaginary, ops.to_format(imaginary, "FRACTAL_NZ"), ops.Tensor(imaginary, "ND", (3, 8))):
        np.testing.assert_array_equal(ops.to_nd(tensor), X)


def test_a_lazy_out_and_a_conjugated_input_are_refused():
    with pytest.raises(ops.ArgumentError, match="out is a lazily negated"):
        ops.rms_norm(X, out=negated(X))
    for module in (ops, fused):
        with pytest.raises(ops.ArgumentError, match="x has dtype complex64"):
            module.rms_norm(torch.ones(3, 8, dtype=torch.complex64).conj())


def test_an_out_that_overlaps_itself_is_refused():
    for out in (as_strided(np.empty(24, "f4"), (3, 8), (16, 4)), torch.empty(8).expand(3, 8)):
        with pytest.raises(ops.ArgumentError, match="out overlaps itself"):
            ops.rms_norm(X, out=out)


def test_overlap_is_judged_exactly():
    middle = np.empty(200, "f2")[100:]
    for strides in itertools.product([-6, 0, 1, 2, 4, 6, 14], repeat=3):
        starts = np.sort(np.indices((2, 3, 2)).reshape(3, -1).T @ strides)
        assert overlaps_itself(as_strided(middle, (2, 3, 2), strides)) == (np.diff(starts) < 2).any(), strides


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("epsilon", [1e-40, 1e-300])
def test_a_tiny_epsilon_leaves_a_row_of_zeros_zero(name, epsilon):
    inputs = [np.zeros((2, 8), "float32")] * (1 + name.startswith("add"))
    results = [getattr(ops, name)(*inputs, epsilon=epsilon, backend=backend) for backend in ("cpu", "sim")]
    tensors = [torch.from_numpy(array).requires_grad_() for array in inputs]
    result = getattr(fused, name)(*tensors, epsilon=epsilon)
    y = result[0] if name.startswith("add") else result
    assert not np.any(results) and not y.any()
    assert torch.autograd.grad(y.sum(), tensors[0])[0].isfinite().all()


@pytest.mark.parametrize("make", [np.asarray, torch.from_numpy, lambda array: ops.to_format(array, "FRACTAL_NZ")])
def test_the_remedy_for_a_dtype_can_be_followed(make):
    x = make(X.astype("float64"))
    with pytest.raises(ops.ArgumentError) as raised:
        ops.rms_norm(x)
    (remedy,) = re.findall(r"convert it with (.*)\)$", str(raised.value))
    converted = eval(remedy, {"x": x, "torch": torch, "ops": ops, "dataclasses": dataclasses})
    np.testing.assert_allclose(ops.to_nd(ops.rms_norm(converted)), ops.rms_norm(X), rtol=1e-5)


def test_the_simulators_remedy_for_gamma_can_be_followed():
    array, gamma = X.reshape(2, 3, 4), X.reshape(6, 4)[:2]
    x = ops.to_format(array, "FRACTAL_NZ")
    with pytest.raises(ops.ArgumentError, match=r"; give both in ND$"):
        ops.rms_norm(x, gamma, axis=(0, 2), backend="sim")
    expected = ops.to_nd(ops.rms_norm(x, gamma, axis=(0, 2)))
    np.testing.assert_allclose(ops.rms_norm(ops.to_nd(x), gamma, axis=(0, 2), backend="sim"), expected, rtol=1e-5)


def test_the_simulator_takes_a_plain_gamma_for_a_transposed_x():
    x, gamma = ops.to_format(X.reshape(1, 2, 3, 4), "NHWC", ori_format="NCHW"), X.reshape(-1)[:6].reshape(2, 3)
    cpu, sim = (ops.rms_norm(x, gamma, axis=(1, 2), backend=backend).data for backend in ("cpu", "sim"))
    np.testing.assert_allclose(sim, cpu, rtol=1e-5)
