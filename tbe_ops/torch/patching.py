"""Putting the operators into a model that exists, and taking them out again."""

import itertools

import torch
from torch import Tensor, nn

from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.patch_report import PatchReport
from tbe_ops.operators.registry import operators
from tbe_ops.torch import swap
from tbe_ops.torch.recognition.findings import Site
from tbe_ops.torch.recognition.probing import forget
from tbe_ops.torch.recognition.steps import product_pays
from tbe_ops.torch.serving import serves
from tbe_ops.torch.tensors import dtype_name


def patch(model: nn.Module) -> PatchReport:
    """Make this model, and no other, use the operators. Returns what was swapped; a second call swaps nothing.

    It finds norms, rotations and feed-forward blocks by what they compute. A module only changes its class to a
    subclass, so it keeps its parameters, hooks and `state_dict` keys, and runs its stock code on tensors that the
    operator does not take.
    """
    _check("patch", model)
    forget()
    report = PatchReport()
    is_sharded = any(hasattr(module, "unshard") for module in model.modules())  # FSDP gathers weights for each call
    for name, module in model.named_modules():
        if swap.is_swapped(module):
            continue
        found = swap.examine(module)
        reasons, runs = found.left, False
        for first in found.sites:
            site: Site | None = first
            while site and (obstacle := _obstacle(site, module, model, is_sharded)):
                site = site.otherwise
            if site is None:
                reasons.append(str(obstacle))
                continue
            runs = True
            op_type = operators()[site.operator].declaration.op_type
            report.swapped.setdefault(f"{name}.{site.path}".strip("."), op_type)  # its parent may have claimed a norm
        if runs or isinstance(module, nn.TransformerEncoderLayer):  # or it would not call its norms
            swap.swap(module, found)
        if reasons:
            report.skipped[name] = "; ".join(dict.fromkeys(reasons))
    return report


def unpatch(model: nn.Module) -> None:
    """Give every module that `patch` changed its stock class again."""
    _check("unpatch", model)
    for module in model.modules():
        swap.restore(module)


def _check(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"{caller}: model is a {type(model).__name__}; it must be a torch.nn.Module")


def _obstacle(site: Site, module: nn.Module, model: nn.Module, is_sharded: bool) -> str | None:
    """Why the operator would not run there, for inputs like the nearest weight."""
    if "forward" in vars(module):
        return "its forward has been replaced"
    if site.obstacle:
        return site.obstacle
    own = list(module.get_submodule(site.path).parameters(recurse=False))
    for weight in own:
        if type(weight) not in (Tensor, nn.Parameter) and not is_sharded:
            return f"its weight is a {type(weight).__name__}"
    weights = itertools.chain(own, module.parameters(), model.parameters(), [torch.empty(0, device="cpu")])
    weight = next(each for each in weights if each.is_floating_point())
    x = torch.empty(0, dtype=weight.dtype, device="cpu" if weight.is_meta else weight.device)
    declaration, where = operators()[site.operator].declaration, f"{dtype_name(x.dtype)} on {x.device.type}"
    if not serves(site.operator, *(None if each.optional else x for each in declaration.inputs)):
        return f"{declaration.op_type} does not take {where}"
    if site.operator.endswith("matmul") and not product_pays(x, gated=site.otherwise is not None):
        return f"PyTorch's own product is faster for {where}"
    return None
