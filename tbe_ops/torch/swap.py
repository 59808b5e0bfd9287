"""Changing a module's class to a subclass with some fused methods, and back."""

import functools
import inspect
from types import FunctionType
from typing import Any

import torch
from torch import nn

from tbe_ops.torch import layers
from tbe_ops.torch.recognition import blocks, code, encoder_layer, norms, rotations
from tbe_ops.torch.recognition.findings import Findings, Site
from tbe_ops.torch.recognition.probing import quiet_bases

_LAYERS = {nn.LayerNorm: (layers.LayerNorm, "layer_norm"), nn.RMSNorm: (layers.RMSNorm, "rms_norm")}


def is_swapped(module: nn.Module) -> bool:
    return hasattr(type(module), "stock_class") or isinstance(module, layers.NORMS)


def examine(module: nn.Module) -> Findings:
    found = Findings()
    if type(module) in _LAYERS:
        obstacle = None if layers.is_unchanged(module) else "the forward of its class has been replaced"
        found.sites.append(Site("", _LAYERS[type(module)][1], obstacle))
        return found
    if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
        return Findings(
            left=["it is a graph, so patch the model before it is traced or scripted"] if module._modules else []
        )
    norms.find(module, found)
    if not found.sites:
        for part in (blocks, rotations, encoder_layer):
            part.find(module, found)
    return found


def swap(module: nn.Module, found: Findings) -> None:
    kind: Any = type(module)
    if kind in _LAYERS:
        module.__class__ = _LAYERS[kind][0]
    elif found.methods:
        module.__class__ = _subclass(kind, tuple(found.methods.items()))


def restore(module: nn.Module) -> None:
    if is_swapped(module) and not getattr(module, "built_fused", False):
        module.__class__ = _without_ours(module.__class__)


@functools.cache
def _without_ours(kind: type) -> type:
    if "stock_class" in vars(kind) or kind in (layers.LayerNorm, layers.RMSNorm):
        return kind.__bases__[-1]
    bases = tuple(map(_without_ours, kind.__bases__))
    if bases == kind.__bases__:
        return kind
    return type(kind)(kind.__name__, bases, dict(vars(kind)))  # made from ours since, as by FSDP or a parametrization


def _named_like(kind: Any, members: dict[str, Any]) -> type:
    """Transformers and FSDP find layers by the names of their classes."""
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    return type(kind)(kind.__name__, quiet_bases(kind), names | members)


@functools.cache
def _subclass(kind: type, methods: tuple[tuple[str, code.Function], ...]) -> type:
    members = {name: _override(kind, name, fused) for name, fused in methods}
    return _named_like(kind, members | {"stock_class": kind, "__reduce_ex__": _reduce})


def _override(_kind: type, _name: str, _fused: code.Function) -> Any:
    """To TorchScript and `inspect` it is the stock method, whose source and globals they find through it."""
    _stock = getattr(_kind, _name)

    def method(*arguments: Any, **options: Any) -> Any:
        current = getattr(_kind, _name)  # another library may have replaced it since
        return (_fused if current is _stock else current)(*arguments, **options)

    copy = functools.update_wrapper(code.copy_of(method, scope=code.inner(_stock).__globals__), _stock)
    return copy if isinstance(inspect.getattr_static(_kind, _name), FunctionType) else staticmethod(copy)


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    """A copy or a pickle holds the stock class and the state, so it does not depend on how `patch` works."""
    return blank, (_without_ours(module.__class__),), module.__getstate__()


def blank(kind: type) -> nn.Module:
    """Pickles name this function."""
    return object.__new__(swapped_on_loading(kind))


@functools.cache
def swapped_on_loading(kind: type) -> type:
    def set_state(module: Any, state: Any) -> None:
        module.__class__ = kind
        module.__setstate__(state)
        swap(module, examine(module))

    return _named_like(kind, {"__setstate__": set_state})
