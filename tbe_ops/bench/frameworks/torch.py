"""The operators and PyTorch's own layers, both eager."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import tbe_ops.torch
from tbe_ops.bench.frameworks import chain
from tbe_ops.native import host
from tbe_ops.operators.registry import operators
from tbe_ops.torch.tensors import to_tensor


def contenders(operator: str, arguments: dict[str, Any], nodes: int = 1) -> dict[str, Callable[[], object]]:
    torch.set_num_threads(host.thread_count())
    given = {name: to_tensor(value) if isinstance(value, np.ndarray) else value for name, value in arguments.items()}
    x = given.pop("x")
    ours = partial(getattr(tbe_ops.torch, operator), **given)
    stock = operators()[operator].required_part("torch_peers").stock(operator, given)
    return {"in graph": partial(chain(ours, nodes), x), "stock": partial(chain(stock, nodes), x)}
