"""RoPE as MindSpore computes it, for the benchmark."""

from mindspore import Tensor, ops


def rope(x: Tensor, cos: Tensor, sin: Tensor, mode: str = "half", layout: str = "BSND") -> Tensor:
    if layout == "BSND":
        cos, sin = ops.expand_dims(cos, -2), ops.expand_dims(sin, -2)
    a, b = ops.chunk(x, 2, -1) if mode == "half" else (x[..., ::2], x[..., 1::2])
    pair = (a * cos - b * sin, b * cos + a * sin)
    return ops.concat(pair, -1) if mode == "half" else ops.stack(pair, -1).reshape(x.shape)
