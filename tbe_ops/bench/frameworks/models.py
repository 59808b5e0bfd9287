"""Whole Hugging Face models, without their heads, before and after `patch`. Random weights spare a download."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import transformers
from torch.nn import functional

from tbe_ops.bench.frameworks import PATCHED, STOCK, TRAINING
from tbe_ops.native import host
from tbe_ops.torch import patch


def contenders(settings: Mapping[str, Any], task: str, length: int) -> dict[str, Callable[[], object]]:
    torch.set_num_threads(host.thread_count())
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings)
    stock = transformers.AutoModel.from_config(config).train(task == TRAINING)
    patched = copy.deepcopy(stock)
    patch(patched)
    tokens = torch.randint(config.vocab_size, (1, length))
    target = torch.randn(1, length, config.hidden_size)

    def prepare(model: torch.nn.Module) -> Callable[[], object]:
        if task == TRAINING:
            return partial(_train, model, torch.optim.SGD(model.parameters(), lr=1e-4), tokens, target)
        return partial(_infer, model, tokens)

    return {STOCK: prepare(stock), PATCHED: prepare(patched)}


@torch.inference_mode()
def _infer(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens).last_hidden_state


def _train(
    model: torch.nn.Module, optimiser: torch.optim.Optimizer, tokens: torch.Tensor, target: torch.Tensor
) -> torch.Tensor:
    torch.manual_seed(0)  # so that both models drop the same units, and can be compared
    optimiser.zero_grad()
    hidden = model(tokens).last_hidden_state
    functional.mse_loss(hidden, target).backward()
    optimiser.step()
    return hidden.detach()
