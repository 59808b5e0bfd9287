"""Putting the operators into a model that exists."""

import sys
from collections import Counter
from dataclasses import dataclass, field

from torch import nn

from tbe_ops.core.errors import ArgumentError
from tbe_ops.torch.layers import LayerNorm, RMSNorm
from tbe_ops.torch.swap import Swap
from tbe_ops.torch.tensors import device_error


@dataclass(frozen=True)
class PatchReport:
    """By the names of `named_modules`: the operator type that now does a layer's work, or why none does."""

    swapped: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {op_type}" for op_type, count in sorted(Counter(self.swapped.values()).items()))
        return "\n".join(
            [f"Swapped in {counts or 'nothing'}", *(f"Left {n}: {why}" for n, why in self.skipped.items())]
        )


_STOCK_SWAPS = {nn.LayerNorm: Swap(LayerNorm, {"": "FusedLayerNorm"}), nn.RMSNorm: Swap(RMSNorm, {"": "FusedRmsNorm"})}


def patch(model: nn.Module) -> PatchReport:
    """Make this model, and no other, use the operators. Returns what was swapped; a second call swaps nothing.

    It knows `nn.LayerNorm` and `nn.RMSNorm` anywhere, and the layers of Hugging Face's BERT, DistilBERT, GPT-2 and
    Llama. A module only changes its class to a subclass, so it keeps its parameters, hooks and `state_dict` keys.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"patch: model is a {type(model).__name__}; it must be a torch.nn.Module")
    for name, parameter in model.named_parameters():
        if not (parameter.is_cpu or parameter.is_meta):
            raise device_error("patch", name, parameter)
    swaps = _STOCK_SWAPS
    if "transformers" in sys.modules:  # or the model has none of its layers
        from tbe_ops.torch.hugging_face import SWAPS

        swaps = swaps | SWAPS

    report = PatchReport()
    for name, module in model.named_modules():
        if swap := swaps.get(type(module)):  # a subclass may compute something else
            if obstacle := "its forward has been replaced" if "forward" in vars(module) else swap.obstacle(module):
                report.skipped[name] = obstacle
                continue
            module.__class__ = swap.replacement
            for path, op_type in swap.operators.items():  # parents come first, and may have claimed a norm
                report.swapped.setdefault(f"{name}.{path}".strip("."), op_type)
    return report
