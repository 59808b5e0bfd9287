"""The backward operators: their references against PyTorch's autograd, and their kernels against the references."""

import os
import subprocess
import sys

import numpy as np
import pytest
from support import assert_identical

import tbe_ops as ops
from tbe_ops.backends.sim.launch import run_program
from tbe_ops.core.cases import DTYPES
from tbe_ops.core.chips import ONE_CHIP_PER_CORE, find_chip
from tbe_ops.core.declarations import declarations, framework_declarations
from tbe_ops.operators.judging import expected_outputs, input_layouts, judge, plan
from tbe_ops.operators.norms.cases import norm_grad_case
from tbe_ops.operators.products.cases import activation_grad_case
from tbe_ops.operators.registry import framework_operators

NORM, ACTIVATION = (framework_operators()[name] for name in ("norm_grad", "activation_grad"))
ACTIVATIONS = {"silu": 80, "gelu": 12, "gelu_tanh": 9, "gelu_sigmoid": 47}  # and where the slope leaves float32
WIDTHS = ((1, 17), (17, 130), (130, 520), (520, 4000), (9000, 14000))  # each takes another way through the kernel

each_backend = pytest.mark.parametrize("backend", ["cpu", "sim"])
each_chip = pytest.mark.parametrize("chip", ONE_CHIP_PER_CORE, ids=lambda chip: chip.name)


def assert_accurate(operator, arguments, **target):
    assert judge(operator, arguments, operator.function(**arguments, **target)).faults == ()


def test_every_function_names_a_backward_operator_that_is_checked_with_it():
    for name, declaration in declarations().items():
        assert declaration.backward in framework_declarations()
        assert {operator.name for operator, _ in plan([name])} == {name, declaration.backward}
    assert not hasattr(ops, "norm_grad") and not hasattr(ops, "activation_grad")


@pytest.mark.parametrize("centre", [True, False])
def test_the_norms_reference_is_autograds(centre):
    import torch

    arguments = norm_grad_case((2, 21, 9), "float64", has_dsum=True, centre=centre, parts=4).arguments
    dy, x, gamma, dsum = (torch.tensor(arguments[name], requires_grad=True) for name in ("dy", "x", "gamma", "dsum"))
    beta, norm = torch.zeros_like(gamma, requires_grad=True), torch.layer_norm if centre else torch.rms_norm
    y = norm(x, [9], gamma, eps=1e-5) + beta
    dx, *sums = expected_outputs(NORM, arguments)
    theirs = torch.autograd.grad([y, x * 1], [x, gamma, beta], [dy, dsum])
    for ours, their in zip([dx, *(each.sum(0) for each in sums)], theirs, strict=True):
        np.testing.assert_allclose(ours, their, rtol=1e-10)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_activations_reference_is_autograds(activation):
    import torch

    arguments = activation_grad_case((200,), "float64", activation, gated=True, with_y=True).arguments
    dy, x, up = (torch.tensor(arguments[name], requires_grad=True) for name in ("dy", "x", "up"))
    if activation in ("gelu", "gelu_tanh"):
        y = up * torch.nn.functional.gelu(x, approximate="none" if activation == "gelu" else "tanh")
    else:
        y = up * x * torch.sigmoid(x * (1 if activation == "silu" else 1.702))
    theirs = [*torch.autograd.grad(y, [x, up], dy), y.detach()]
    np.testing.assert_allclose(expected_outputs(ACTIVATION, arguments), np.stack(theirs), rtol=1e-9, atol=1e-14)


@each_backend
@pytest.mark.parametrize(("activation", "end"), ACTIVATIONS.items())
def test_a_slope_is_finite_everywhere_and_relatively_accurate_in_both_tails(backend, activation, end):
    sizes = np.geomspace(1e-38, 3e38, 300)
    x = [np.linspace(-end, -2, 500), np.linspace(-0.5, 120, 500), sizes, -sizes[(sizes < 0.5) | (sizes > 200)], [0]]
    x = np.concatenate([*x, [np.inf, -np.inf, np.nan] * (backend == "cpu")]).astype("float32")
    arguments = {"dy": np.ones_like(x), "x": x, "activation": activation}
    dx, _, _ = ACTIVATION.function(**arguments, backend=backend)
    np.testing.assert_allclose(dx, expected_outputs(ACTIVATION, arguments)[0], rtol=2.0**-15, atol=1e-40)


@each_backend
def test_any_shape_serves_even_an_empty_one(backend):
    for shape in [(), (2, 0, 16), (63,), (5, 3, 300)]:
        case = activation_grad_case(shape, "float32", "gelu", gated=False, with_y=True)
        assert_accurate(ACTIVATION, case.arguments, backend=backend)
    for shape in [(7,), (2, 0, 7), (3, 1), (300, 7)] + [(3, 0)] * (backend == "cpu"):
        assert_accurate(NORM, norm_grad_case(shape, "float32", with_dbeta=False).arguments, backend=backend)


@each_backend
def test_frozen_parameters_change_nothing_in_dx(backend):
    arguments = norm_grad_case((40, 100), "float32").arguments
    frozen = arguments | {"with_dgamma": False, "with_dbeta": False}
    dx, zero = NORM.function(**arguments, backend=backend)[0], np.zeros((1, 1), "float32")
    assert_identical(NORM.function(**frozen, backend=backend), (dx, zero, zero))
    assert_accurate(NORM, frozen | {"dy": dx[:0], "x": dx[:0]}, backend=backend)


@each_backend
@pytest.mark.parametrize("value", [0.0, 0.1, -31234.567])
def test_a_constant_row_adds_nothing_to_dgamma(backend, value):
    arguments = norm_grad_case((2, 777), "float32").arguments | {"x": np.full((2, 777), value, "float32")}
    dx, dgamma, _ = NORM.function(**arguments, backend=backend)
    np.testing.assert_allclose(dx, expected_outputs(NORM, arguments)[0], rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(dgamma, 0, atol=1e-5)


def test_the_sums_have_the_same_bits_for_any_number_of_threads():
    script = """if True:
        import sys
        from tbe_ops.operators.norms.cases import norm_grad_case
        from tbe_ops.operators.registry import framework_operators
        _, *sums = framework_operators()["norm_grad"].function(**norm_grad_case((900, 300), "float32").arguments)
        sys.stdout.buffer.write(b"".join(each.tobytes() for each in sums))"""
    _, *sums = NORM.function(**norm_grad_case((900, 300), "float32").arguments)
    for threads in "15":
        output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"TBE_OPS_THREADS": threads})
        assert output == b"".join(each.tobytes() for each in sums)


def check_on_chip(operator, arguments, chip, dynamic):
    layouts = input_layouts(operator, arguments)
    results = tuple(np.empty(each.shape, each.dtype) for each in operator.bind_call(layouts, arguments).outputs)
    given = [arguments[each.name] for each in operator.declaration.inputs if each.name in arguments]
    run_program(operator.build(layouts, arguments, chip.name, dynamic=dynamic), given, results)
    assert judge(operator, arguments, results).faults == (), (layouts, dynamic)


def check_random_calls(chip, seed):
    random = np.random.default_rng([seed, ONE_CHIP_PER_CORE.index(chip)])
    dtypes = [each for each in DTYPES if each != "bfloat16" or "bf162f32" in chip.intrinsics["vconv"]]
    dtype, step = str(random.choice(dtypes)), random.choice([1, 1, 8, 64])
    width = int(-(-random.integers(*WIDTHS[seed % len(WIDTHS)]) // step) * step)
    shape = int(random.integers(1, min(300, 40000 // width) + 2)), width + (width == 2)  # at 2, dx is all cancellation
    dynamic, gated, with_y, *flags = (bool(each) for each in random.random(7) < 0.65)
    options = dict(zip(("centre", "with_dgamma", "with_dbeta", "has_dsum"), flags, strict=True))
    options |= {"parts": int(random.choice([1, 3, 50])), "gamma_dtype": str(random.choice([dtype, "float32"]))}
    check_on_chip(NORM, norm_grad_case(shape, dtype, **options).arguments, chip, dynamic)
    case = activation_grad_case(shape, dtype, str(random.choice(list(ACTIVATIONS))), gated=gated, with_y=with_y)
    check_on_chip(ACTIVATION, case.arguments, chip, dynamic)


@each_chip
def test_random_calls_are_accurate_on_a_chip(chip):
    for seed in range(len(WIDTHS)):
        check_random_calls(chip, seed)


@pytest.mark.slow
@each_chip
def test_many_more_random_calls_are_accurate_on_a_chip(chip):
    for seed in range(len(WIDTHS), 45):
        check_random_calls(chip, seed)


@pytest.mark.parametrize("width", [9000, 9001])
def test_long_rows_in_several_parts_share_no_block(width):
    check_on_chip(NORM, norm_grad_case((17, width), "float16", parts=2).arguments, find_chip("310P3"), True)


def test_bad_arguments_are_named():
    arguments = norm_grad_case((4, 8), "float16").arguments
    for changes, words in [
        ({"parts": 0}, "parts is 0"),
        ({"gamma": arguments["gamma"][:7]}, "gamma has shape"),
        ({"dsum": arguments["dy"].astype("float32")}, "dsum has dtype float32"),
    ]:
        with pytest.raises(ops.ArgumentError, match=words):
            NORM.function(**arguments | changes)
