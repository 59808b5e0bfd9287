"""What a rewritten feed-forward block calls.

A step is handed the block's parts as they are at that moment. It does their work itself only if calling them would do
nothing else, so a part that has been hooked, wrapped or quantised is still called.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules import module as every_module

from tbe_ops.torch import functions, layers
from tbe_ops.torch.recognition.activations import Activation
from tbe_ops.torch.recognition.findings import stock_class
from tbe_ops.torch.recognition.probing import comparable, hold
from tbe_ops.torch.serving import is_in_order, serves

GATED_FORMS = ("silu", "gelu", "gelu_tanh")
APPROXIMATIONS = {"gelu": "none", "gelu_tanh": "tanh", "quick_gelu": "sigmoid"}

_LINEARS = {  # whether the weight is [N, K]
    "torch.nn.modules.linear.Linear.forward": True,
    "transformers.pytorch_utils.Conv1D.forward": False,
    "transformers.models.falcon.modeling_falcon.FalconLinear.forward": True,
}
_TRANSPOSED: dict[Any, bool] = {}  # by `forward`, which another library may replace in the class itself
# Where oneDNN multiplies a 16-bit type natively, it beats our product, which widens its factors.
_FASTER_IN_PYTORCH = {
    torch.bfloat16: torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported(),
    torch.float16: torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported(),
}


def is_linear(module: Any) -> bool:
    return _multiplies(_forward(type(module)))


def _multiplies(forward: Any) -> bool:
    """Whether it is a plain product. The steps know it from then on."""
    if isinstance(forward, FunctionType):
        name = f"{forward.__globals__.get('__name__')}.{forward.__qualname__}"  # `wraps` cannot copy the globals
        if name in _LINEARS:
            _TRANSPOSED[forward] = _LINEARS[name]
    return forward in _TRANSPOSED


def _forward(kind: type) -> Any:
    return getattr(kind, "forward", None)


_multiplies(nn.Linear.forward)  # which merging LoRA leaves, in a model that had none


def is_hooked(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def product_pays(x: Tensor, *, gated: bool) -> bool:
    """Whether ours is faster than the activation and then PyTorch's product.

    On a chip the gated one is modelled to win only for long prompts, so it is not chosen there.
    """
    if not x.is_cpu:
        return not gated
    if gated and (torch.compiler.is_exporting() or torch.jit.is_tracing()) and torch.onnx.is_in_onnx_export():
        return False
    return not _FASTER_IN_PYTORCH.get(x.dtype)


def drops(dropout: Any) -> bool:
    """`dropout` is a module, or the arguments of `functional.dropout`."""
    if type(dropout) is tuple:
        return bool(dropout[0] and dropout[1])
    if type(dropout) is nn.Dropout:
        return bool(dropout.training and dropout.p) or is_hooked(dropout)
    return type(dropout) is not nn.Identity or is_hooked(dropout)


def _is(known: Activation, activation: Any) -> bool:
    if known.settings is None:
        return comparable(activation) == known.function
    is_same = _forward(type(activation)) is known.function
    return is_same and not is_hooked(activation) and hold(known.settings, activation)


def _factors(name: str, inputs: tuple[Tensor, ...], linear: Any, dropouts: tuple[Any, ...]) -> Any:
    """The weight, the bias and `transpose_w`, if the operator is to do the product."""
    x, transposed = inputs[0], _TRANSPOSED.get(_forward(type(linear)))
    if transposed is None or is_hooked(linear) or not isinstance(x, Tensor):
        return None
    for dropout in dropouts:
        if drops(dropout):
            return None
    if not product_pays(x, gated=len(inputs) == 2):
        return None
    w, bias = linear.weight, linear.bias
    if narrow := layers.autocast_dtype(x):
        if x.dtype is not narrow:
            return None
        w, bias = w.to(narrow), None if bias is None else bias.float()
    if serves(name, *inputs, w, bias) and x.ndim and w.ndim == 2 and x.shape[-1] == w.shape[int(transposed)]:
        return w, bias, transposed
    return None


def _finish(x: Any, linear: Any, dropouts: tuple[Any, ...]) -> Any:
    for dropout in dropouts:
        x = functional.dropout(x, *dropout) if type(dropout) is tuple else dropout(x)
    return x if linear is None else linear(x)


@functools.cache
def gated(known: Activation, gate_is_first: bool) -> Callable[..., Any]:
    """linear(dropouts(activation(gate) * up))"""

    def step(activation: Any, operands: tuple[Any, Any], linear: Any = None, *dropouts: Any) -> Any:
        gate, up = operands if gate_is_first else operands[::-1]
        is_served = _is(known, activation) and serves("gated_activation", gate, up) and gate.shape == up.shape
        if not (is_served and (linear is not None or (is_in_order(gate) and is_in_order(up)))):
            return _finish(activation(gate) * up if gate_is_first else up * activation(gate), linear, dropouts)
        if factors := _factors("gated_matmul", (gate, up), linear, dropouts):
            w, bias, transposed = factors
            return functions.gated_matmul(gate, up, w, bias, activation=known.form, transpose_w=transposed)
        return _finish(functions.gated_activation(gate, up, activation=known.form), linear, dropouts)

    return step


@functools.cache
def product(known: Activation) -> Callable[..., Any]:
    """linear(dropouts(activation(x)))"""
    approximate = APPROXIMATIONS[known.form]

    def step(activation: Any, x: Any, linear: Any, *dropouts: Any) -> Any:
        if _is(known, activation) and (factors := _factors("gelu_matmul", (x,), linear, dropouts)):
            w, bias, transposed = factors
            return functions.gelu_matmul(x, w, bias, approximate=approximate, transpose_w=transposed)
        return _finish(activation(x), linear, dropouts)

    return step


def add_norm(norm: Any, x: Any, residual: Any) -> Any:
    """norm(x + residual)"""
    if type(norm) in layers.PLAIN_NORMS and not is_hooked(norm) and (results := layers.add_norm(norm, x, residual)):
        return results[0]
    return norm(x + residual)


def _is_still(forward: Callable[..., Any], module: nn.Module) -> bool:
    return _forward(stock_class(module)) is forward and not is_hooked(module)


@functools.cache
def first_half(forward: Callable[..., Any], up_to_activation: Callable[..., Any]) -> Callable[..., Any]:
    """For a module that ends with an activation. Returns that activation, or None if it has run, and the tensor."""

    def step(module: nn.Module, *inputs: Any) -> Any:
        return up_to_activation(module, *inputs) if _is_still(forward, module) else (None, module(*inputs))

    return step


@functools.cache
def second_half(forward: Callable[..., Any], from_activation: Callable[..., Any]) -> Callable[..., Any]:
    """For a module that begins with a product, and takes what `first_half` returned."""

    def step(module: nn.Module, pending: tuple[Any, Any], *inputs: Any) -> Any:
        activation, x = pending
        if activation is not None and _is_still(forward, module):
            return from_activation(module, pending, *inputs)
        return module(x if activation is None else activation(x), *inputs)

    return step


@functools.cache
def sequence(length: int, products: tuple[tuple[int, int, Callable[..., Any]], ...]) -> Callable[..., Any]:
    """The `forward` of an `nn.Sequential`. Each product has the places of its activation and its linear layer."""

    def forward(self: nn.Sequential, input: Any) -> Any:
        parts, done = list(self), 0
        for first, last, step in products if len(parts) == length else ():
            for part in parts[done:first]:
                input = part(input)
            input, done = step(parts[first], input, parts[last], *parts[first + 1 : last]), last + 1
        for part in parts[done:]:
            input = part(input)
        return input

    return forward
