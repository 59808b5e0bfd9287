"""Eager calls, in the environment that test_torch_npu.py makes."""

import pytest
import torch
from npu_calls import CALLS, SOC, assert_near, both_passes, launches, random, types

import tbe_ops.torch as fused
from tbe_ops import ArgumentError
from tbe_ops.core.declarations import declarations
from tbe_ops.torch.npu.trial import plain_cases, run_case


@pytest.mark.parametrize("step", plain_cases(), ids=lambda step: f"{step[0].name} {step[1].label}")
def test_a_case_is_one_launch_and_as_accurate_as_huawei_asks(step):
    with launches() as launched:
        assert not run_case(*step, "eager").faults
    assert types(launched) == [step[0].declaration.op_type]


def test_every_function_has_a_call():
    assert set(CALLS) == set(declarations())


@pytest.mark.parametrize("name", CALLS)
def test_both_passes_run_on_the_npu(name):
    function, inputs, expected_types = CALLS[name]
    with launches() as launched:
        found = both_passes(function, inputs, torch.Tensor.npu)
    assert types(launched) == expected_types
    assert (launched[0].layouts[0].format, launched[0].layouts[0].shape) == ("NCHW", (2, 3, 5, 32))
    assert_near(found, both_passes(function, inputs, torch.Tensor.float))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(1, 2),
        lambda x: x[1:],
        lambda x: x[..., 8:24],
        lambda x: x[0, 0, 0].expand(3, 32),
        lambda x: x.view(30, 32),
        lambda x: x.view(2, 3, 5, 2, 16),
        lambda x: x.view(30, 32).clone().view(5, 3, 2, 32),
        lambda x: x[1, 2, 3],
    ],
)
def test_a_view_is_read_as_it_looks(view):
    x = random(2, 3, 5, 32, dtype=torch.float32)
    on_npu = x.npu()
    result = fused.rms_norm(view(on_npu))
    assert result.is_contiguous()
    torch.testing.assert_close(result.cpu(), torch.rms_norm(view(x), view(x).shape[-1:], eps=1e-6))
    assert torch.equal(on_npu.cpu(), x)


def test_two_views_of_one_tensor_keep_their_own_shapes():
    """torch_npu describes a view to CANN by rewriting what it knows of the storage."""
    x = random(1, 32, dtype=torch.float32)
    on_npu = x.npu()
    torch.testing.assert_close(fused.rms_norm(on_npu, on_npu.view(32)).cpu(), fused.rms_norm(x, x.view(32)))


def test_an_absent_input_keeps_its_place():
    x, beta = random(4, 32, dtype=torch.float32), random(32, dtype=torch.float32)
    with launches() as launched:
        result = fused.layer_norm(x.npu(), None, beta.npu())
    assert [layout and layout.shape for layout in launched[0].layouts] == [(4, 32), None, (32,), (4, 32)]
    torch.testing.assert_close(result.cpu(), torch.layer_norm(x, (32,), None, beta))


def test_no_rows_are_no_launch_in_either_pass():
    x, gamma = torch.empty(0, 32).npu().requires_grad_(), torch.ones(32).npu().requires_grad_()
    with launches() as launched:
        result = fused.layer_norm(x, gamma)
        result.backward(torch.empty(0, 32).npu())
    assert not launched and result.shape == x.grad.shape == (0, 32) and not gamma.grad.cpu().any()


def test_autocast_narrows_a_products_factors():
    x, w = random(4, 32, dtype=torch.float32), random(32, 16, dtype=torch.float32)
    with torch.autocast("npu", torch.float16):
        result = fused.gelu_matmul(x.npu(), w.npu())
    assert result.dtype == torch.float16
    assert_near([result.cpu().float()], [fused.gelu_matmul(x, w)])


def test_launches_in_a_row_are_each_compiled_for_their_shapes():
    """torch_npu turns JIT compilation off as it queues a launch, while another thread may be compiling the last."""
    x = random(4, 32, dtype=torch.float32)
    result = x.npu()
    for _ in range(8):
        result = fused.rms_norm(result)
    torch.testing.assert_close(result.cpu(), torch.rms_norm(x, (32,)))


def test_jit_compilation_stays_as_it_was_for_other_operators():
    fused.rms_norm(random(4, 32).npu())
    assert torch.npu.is_jit_compile_false() == (SOC == "Ascend910B2")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x: fused.gelu_matmul(x.float(), x.float(), transpose_w=True),
            rf"gelu_matmul: x has dtype float32; on an {SOC} it must be float16 .* x.to\(torch.float16\)",
        ),
        (lambda x: fused.rms_norm(x, torch.ones(32)), "rms_norm: gamma is on cpu; it must be on npu:0, as x is"),
        (lambda x: fused.rms_norm(torch.ones(4, 32), x[0]), "rms_norm: gamma is on npu:0; it must be on cpu, as x is"),
        (lambda x: fused.rms_norm(x, x[0, :16]), r"rms_norm: gamma has shape \(16,\)"),
        (lambda x: fused.gelu_matmul(x[:, :0], x[:0]), "gelu_matmul: x is empty and the result is not"),
    ],
)
def test_what_the_chip_does_not_serve_is_refused_before_cann_sees_it(call, message):
    with launches() as launched, pytest.raises(ArgumentError, match=message):
        call(random(4, 32).npu())
    assert not launched
