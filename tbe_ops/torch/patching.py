"""Putting the operators into a model that exists."""

import sys

from torch import nn

from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.patch_report import PatchReport
from tbe_ops.torch.layers import LayerNorm, RMSNorm
from tbe_ops.torch.swap import Swap
from tbe_ops.torch.tensors import device_error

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
