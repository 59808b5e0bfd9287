"""GELU+MatMul as MindSpore computes it, for the benchmark."""

from mindspore import Tensor, ops


def gelu_matmul(x: Tensor, w: Tensor, bias: Tensor, approximate: str = "tanh", transpose_w: bool = False) -> Tensor:
    gelu = x * ops.sigmoid(1.702 * x) if approximate == "sigmoid" else ops.gelu(x, approximate=approximate)
    rows = gelu.reshape(-1, x.shape[-1])
    return (ops.MatMul(False, transpose_w)(rows, w) + bias).reshape(*x.shape[:-1], -1)
