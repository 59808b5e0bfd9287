"""Going round PyTorch's dispatcher, whose way to a Python kernel and back takes longer than a small norm."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import _C
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from tbe_ops.torch.cpu import Kernels
from tbe_ops.torch.tensors import Values


def _keys(*names: str) -> int:
    sets = (_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in names)
    return functools.reduce(operator.or_, sets).raw_repr()


# Each outside and inside `inference_mode`. Any transform, tracer, mode, layout or other device adds a key.
_OF_PLAIN_THREAD = {_keys("BackendSelect", "ADInplaceOrView"), _keys("BackendSelect")}
_OF_PLAIN_TENSOR = {_keys("CPU", "AutocastCPU", "ADInplaceOrView", "AutogradCPU"), _keys("CPU", "AutocastCPU")}
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_AUTOGRAD = _C.DispatchKey.AutogradFunctionality  # excluded in `inference_mode`, even under `enable_grad`


def shortcut(dispatch: Callable[..., Any], kernels: Kernels, record: Callable[..., Any]) -> Callable[..., Any]:
    """`dispatch`, or if nothing would intercept the call the kernel at once, through `record` for a gradient."""

    def call(values: Values, *inputs: Any) -> Any:
        if (
            is_compiling()
            or _C._dispatch_tls_local_include_set().raw_repr() not in _OF_PLAIN_THREAD
            or _C._is_torch_function_mode_enabled()
            or forward_ad._current_level >= 0
            or torch.autograd._profiler_enabled()
        ):
            return dispatch(*inputs, *values)
        requires_grad = False
        for tensor in inputs:
            if tensor is not None:
                if type(tensor) not in _PLAIN_TYPES or _C._dispatch_keys(tensor).raw_repr() not in _OF_PLAIN_TENSOR:
                    return dispatch(*inputs, *values)
                requires_grad = requires_grad or tensor.requires_grad
        if requires_grad and torch.is_grad_enabled() and not _C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD):
            return record(kernels.run, values, *inputs)
        return kernels.run(inputs, values)

    return call
