"""Both modes of differentiation, from an operator's derivatives.py. Without one, it serves for inference.

`torch.library.register_autograd` drops tangents silently and fails under `torch.func`. So each operator has an Autograd
kernel that works as those of PyTorch's own do: it handles one level of differentiation, and passes the call down.
"""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.forward_ad import _set_fwd_grad_enabled

from tbe_ops.core.declarations import attributes_from_node
from tbe_ops.operators.differentiation import PARTS_ON_NPU, Call, Rule
from tbe_ops.operators.registry import Operator
from tbe_ops.torch import arrays
from tbe_ops.torch.tensors import Inputs, Values, as_tuple, named_values, split_arguments

_LEVEL = 0  # of forward mode. It is the only one: `torch.func` nests by wrapping tensors


class Derivatives:
    """`record(run, values, *inputs)` gives `run(inputs, values)`, with its node in the backward graph."""

    def __init__(self, operator: Operator, overload: Any) -> None:
        self._operator, self._declaration, self._overload = operator, operator.declaration, overload
        self._rules = operator.part("derivatives")
        self._backward = functools.lru_cache(256)(self._prepare_backward)
        self.record = self._node(forward=self._forward)
        self._record_both_modes = self._node(forward=self._forward_for_both_modes, jvp=self._tangents)

    def _node(self, **methods: Callable[..., Any]) -> Callable[..., Any]:
        """`Function.apply` would handle all levels of `torch.func` at once. That of its base handles one."""
        node: Any = type(
            self._declaration.op_type, (torch.autograd.Function,), {"backward": self._gradients, **methods}
        )
        return super(torch.autograd.Function, node).apply  # type: ignore[misc]

    def kernel(self, keys: Any, *arguments: Any) -> Any:
        inputs, values = split_arguments(self._declaration, arguments)
        is_forward_on, is_backward_on = torch._C._is_fwd_grad_enabled(), torch.is_grad_enabled()
        has_tangent = is_forward_on and any(_unpack(tensor)[1] is not None for tensor in inputs)
        needs_grad = is_backward_on and torch._C._any_requires_grad(*inputs)

        def below(inputs: Inputs, values: Values) -> Any:
            # A node turns both modes off, but outer `torch.func` transforms need them.
            with torch.set_grad_enabled(is_backward_on), _set_fwd_grad_enabled(is_forward_on):
                return self._redispatch(keys, inputs, values)

        if not (has_tangent or needs_grad):
            return self._redispatch(keys, inputs, values)
        if self._declaration.is_backward:
            return self.composed(*arguments)
        with enable_single_level_autograd_function():
            return self._record_both_modes(below, values, *inputs)

    def composed(self, *arguments: Any) -> Any:
        """A backward operator's results, from functions that PyTorch can differentiate and batch."""
        inputs, values = split_arguments(self._declaration, arguments)
        return self._rule("composed", self._describe(values))(*inputs)

    def _redispatch(self, keys: Any, inputs: Inputs, values: Values) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self._overload.redispatch(keys & torch._C._after_autograd_keyset, *inputs, *values)

    def _describe(self, values: Values, are_wanted: Sequence[bool] = (), is_cpu: bool = True) -> Call:
        declaration = self._declaration
        given = named_values(declaration, values)
        wanted = {each.name for each, is_wanted in zip(declaration.inputs, are_wanted, strict=False) if is_wanted}
        return Call(declaration.name, attributes_from_node(declaration, given), wanted, 1 if is_cpu else PARTS_ON_NPU)

    def _rule(self, kind: str, call: Call) -> Rule:
        if not hasattr(self._rules, kind):
            raise NotImplementedError(
                f"{call.name} has no such derivative: "
                f"add `{kind}` to tbe_ops/operators/{self._operator.family}/derivatives.py"
            )
        return getattr(self._rules, kind)(arrays, call)

    def _prepare_backward(self, values: Values, needs_grad: Sequence[bool], is_cpu: bool) -> tuple[Any, Rule]:
        """What picks the tensors to keep, and the rule. Its lack is no fault until a gradient is asked for."""
        call, names = self._describe(values, needs_grad[2:], is_cpu), [each.name for each in self._declaration.tensors]
        saved = self._rules.saved(call) if self._rules and hasattr(self._rules, "saved") else names
        pick = itemgetter(*(place if name in saved else -1 for place, name in enumerate(names)))
        if hasattr(self._rules, "backward"):
            return pick, self._rule("backward", call)
        return pick, lambda *tensors: self._rule("backward", call)(*tensors)

    def _forward(self, ctx: Any, run: Callable[[Inputs, Values], Any], values: Values, *inputs: Any) -> Any:
        results = run(inputs, values)
        pick, ctx.rule = self._backward(values, ctx.needs_input_grad, inputs[0].is_cpu)
        if type(results) is tuple:
            _allow_absent_gradients(ctx, results[:1])
            ctx.save_for_backward(*pick((*inputs, *results, None)))
        else:
            ctx.save_for_backward(*pick((*inputs, results, None)))
        return results

    def _forward_for_both_modes(self, ctx: Any, run: Any, values: Values, *inputs: Any) -> Any:
        results = self._forward(ctx, run, values, *inputs)
        _allow_absent_gradients(ctx, as_tuple(results))
        ctx.save_for_forward(*inputs)  # only until the call returns
        ctx.values = values
        return results

    @staticmethod
    def _gradients(ctx: Any, *upstream: Tensor | None) -> Inputs:
        """The engine casts each to its input's dtype."""
        if upstream[0] is None:
            shape, dtype, device = ctx.outputs[0]
            upstream = torch.zeros(shape, dtype=dtype, device=device), *upstream[1:]
        return None, None, *ctx.rule(ctx.saved_tensors, upstream)

    def _tangents(self, ctx: Any, _run: None, _values: None, *tangents: Tensor | None) -> Any:
        rule = self._rule("tangents", self._describe(ctx.values, [tangent is not None for tangent in tangents]))
        with _set_fwd_grad_enabled(True):  # for outer transforms; this level's tangents are taken off
            found = rule(_widened([_unpack(each)[0] for each in ctx.saved_tensors]), _widened(tangents))
            pairs = zip(found, ctx.outputs, strict=True)
            results = tuple(tangent.reshape(shape).to(dtype) for tangent, (shape, dtype, _) in pairs)
        return results if len(results) > 1 else results[0]


def _allow_absent_gradients(ctx: Any, outputs: Sequence[Tensor]) -> None:
    """They arrive as None, not as zeros, and so do tangents."""
    ctx.set_materialize_grads(False)
    ctx.outputs = [(each.shape, each.dtype, each.device) for each in outputs]


def _unpack(tensor: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """The value and its tangent. `forward_ad.unpack_dual` misses a level that a compiled graph has entered."""
    if tensor is None or tensor.is_inference():
        return tensor, None
    return torch._unpack_dual(tensor, _LEVEL)


def _widened(tensors: Sequence[Tensor | None]) -> Inputs:
    return tuple(each.float() if each is not None and each.is_floating_point() else each for each in tensors)
