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
    (stock, patched), tokens = _models(settings, task, length)
    target = torch.randn(1, length, stock.config.hidden_size)

    def prepare(model: torch.nn.Module) -> Callable[[], object]:
        if task == TRAINING:  # a step of no length takes as long as any, and leaves the results comparable
            return partial(_train, model, torch.optim.SGD(model.parameters(), lr=0), tokens, target)
        return partial(_infer, model, tokens)

    return {STOCK: prepare(stock), PATCHED: prepare(patched)}


def kept_bytes(settings: Mapping[str, Any], length: int) -> list[int]:
    """What the stock and the patched model keep for the backward pass, besides their parameters."""
    models, tokens = _models(settings, TRAINING, length)
    return [_kept_bytes(model, tokens) for model in models]


def _models(settings: Mapping[str, Any], task: str, length: int) -> tuple[tuple[Any, Any], torch.Tensor]:
    """They share their parameters, so that neither gains from where those lie in memory."""
    torch.set_num_threads(host.thread_count())
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings)
    stock = transformers.AutoModel.from_config(config).train(task == TRAINING)
    patched = copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()})
    patch(patched)
    return (stock, patched), torch.randint(config.vocab_size, (1, length))


def _kept_bytes(model: torch.nn.Module, tokens: torch.Tensor) -> int:
    storages = {}  # held here, so that no address is used twice

    def keep(tensor: torch.Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None):
        model(tokens)
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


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
