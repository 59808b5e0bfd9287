"""The operators and PyTorch's own layers, both eager."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import tbe_ops.torch
from tbe_ops.bench.frameworks import chain
from tbe_ops.native import host
from tbe_ops.torch.tensors import to_tensor


def contenders(operator: str, arguments: dict[str, Any], nodes: int = 1) -> dict[str, Callable[[], object]]:
    torch.set_num_threads(host.thread_count())
    given = {name: to_tensor(value) if isinstance(value, np.ndarray) else value for name, value in arguments.items()}
    x = given.pop("x")
    ours, stock = partial(getattr(tbe_ops.torch, operator), **given), _stock(operator, given)
    return {"in graph": partial(chain(ours, nodes), x), "stock": partial(chain(stock, nodes), x)}


def _stock(operator: str, given: dict[str, Any]) -> Callable[[torch.Tensor], torch.Tensor]:
    if operator == "gelu_matmul":
        weight = given["w"] if given["transpose_w"] else given["w"].T.contiguous()
        return lambda x: functional.linear(functional.gelu(x, approximate=given["approximate"]), weight, given["bias"])
    if operator == "rope":  # PyTorch has no such layer, so this is how Hugging Face's Llama writes it
        cos, sin = (given[name].repeat(1, 2)[:, None] for name in ("cos", "sin"))
        half = cos.shape[-1] // 2
        return lambda x: x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin
    weights = [given[name] for name in ("gamma", "beta") if name in given]
    norm, shape, epsilon = getattr(functional, operator), weights[0].shape, given["epsilon"]
    return lambda x: norm(x, shape, *weights, epsilon)
