"""GELU+MatMul as MindSpore computes it, for the benchmark."""

from mindspore import Tensor, ops


def gelu_matmul(x: Tensor, w: Tensor, bias: Tensor, approximate: str = "tanh", transpose_w: bool = False) -> Tensor:
    rows = ops.gelu(x, approximate=approximate).reshape(-1, x.shape[-1])
    return (ops.MatMul(False, transpose_w)(rows, w) + bias).reshape(*x.shape[:-1], -1)
