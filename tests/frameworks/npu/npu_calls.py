"""What the tests in torch_npu's environment share."""

import sys
from contextlib import contextmanager

import fake_acl
import torch

import tbe_ops.torch as fused

SOC = torch.npu.get_device_name()


@contextmanager
def launches():
    """Yields a list, which afterwards has what the block launched."""
    torch.npu.synchronize()
    start, found = len(fake_acl.launches), []
    yield found
    torch.npu.synchronize()
    found += fake_acl.launches[start:]
    assert not {"tvm", "tbe"} & set(sys.modules), "CANN's compiler needs these names"


def types(launched):
    return [each.op_type for each in launched]


def random(*shape, dtype=torch.float16, scale=1.0):
    return (scale * torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + len(shape)))).to(dtype)


def _rope(x, cos, sin):
    return fused.rope(x, cos.detach(), sin.detach(), layout="BNSD")


_X, _OTHER, _GAMMA = random(2, 3, 5, 32), random(2, 3, 5, 32).flip(0), random(32)
_W, _ANGLES = random(48, 32, scale=0.2), random(5, 16, dtype=torch.float32)

# A function of tensors, its inputs, and the types that its two passes launch. x has rank 4, so it arrives as NCHW.
CALLS = {
    "layer_norm": (fused.layer_norm, [_X, _GAMMA, _GAMMA.flip(0)], ["FusedLayerNorm", "FusedNormGrad"]),
    "rms_norm": (fused.rms_norm, [_X, _GAMMA.float()], ["FusedRmsNorm", "FusedNormGrad"]),
    "add_layer_norm": (fused.add_layer_norm, [_X, _OTHER, _GAMMA, _GAMMA], ["FusedAddLayerNorm", "FusedNormGrad"]),
    "add_rms_norm": (fused.add_rms_norm, [_X, _OTHER, _GAMMA], ["FusedAddRmsNorm", "FusedNormGrad"]),
    "rope": (_rope, [_X, _ANGLES.cos(), _ANGLES.sin()], ["FusedRope", "FusedRope"]),
    "gated_activation": (fused.gated_activation, [_X, _OTHER], ["FusedGatedActivation", "FusedActivationGrad"]),
    "gelu_matmul": (
        lambda x, w, bias: fused.gelu_matmul(x, w, bias, transpose_w=True),
        [_X, _W, random(48)],
        ["FusedGeluMatMul", "FusedActivationGrad"],
    ),
    "gated_matmul": (
        fused.gated_matmul,
        [_X, _OTHER, _W.T.contiguous()],
        ["FusedGatedMatMul", "FusedActivationGrad"],
    ),
}


def both_passes(function, inputs, move):
    """The results and the gradients, in float32 on the CPU."""
    leaves = [move(tensor).detach().requires_grad_() for tensor in inputs]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    upstream = [move(random(*each.shape).flip(-1)).to(each.dtype) for each in results]
    gradients = torch.autograd.grad(results, leaves, upstream, allow_unused=True)
    return [each.detach().cpu().float() for each in (*results, *gradients) if each is not None]


def assert_near(found, expected):
    """To a few roundings in float16 of the largest value."""
    for one, other in zip(found, expected, strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=2**-9 * float(other.abs().max()))
