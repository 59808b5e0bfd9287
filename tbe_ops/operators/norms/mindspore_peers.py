"""Each norm as MindSpore computes it, for the benchmark."""

import mindspore as ms
from mindspore import Tensor, ops


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, axis: int = -1, epsilon: float = 1e-5) -> Tensor:
    return ops.LayerNorm(axis, axis, epsilon)(x, gamma, beta)[0]


def rms_norm(x: Tensor, gamma: Tensor, axis: int = -1, epsilon: float = 1e-6) -> Tensor:
    """`ops.rms_norm` has no CPU kernel."""
    wide = x.astype(ms.float32)
    return (wide * ops.rsqrt((wide * wide).mean(axis, True) + epsilon)).astype(x.dtype) * gamma
