"""Backward passes, from `gradients` in an operator's torch_rules.py. Without one, it serves for inference.

A rule takes the gradients of the outputs, the inputs by name, the names of those that need a gradient, and the
attributes. It returns gradients by name. All floating tensors are in float32.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tbe_ops.operators.registry import Operator


def _refuse(operator: Operator, *_: Any) -> None:
    raise NotImplementedError(
        f"{operator.name} has no gradient: add tbe_ops/operators/{operator.family}/torch_rules.py"
    )


def register(name: str, operator: Operator) -> None:
    rule = getattr(operator.part("torch_rules"), "gradients", None)
    if rule is None:  # PyTorch would only warn, and leave its share of every gradient out
        torch.library.register_autograd(name, functools.partial(_refuse, operator))
        return
    names = [tensor.name for tensor in operator.declaration.inputs]

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(*inputs[: len(names)])
        given = zip(operator.declaration.attributes, inputs[len(names) :], strict=True)
        # As the kernel took them: a tiny epsilon is raised.
        ctx.attributes = [each.checked(value) if type(value) is float else value for each, value in given]

    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs = dict(zip(names, ctx.saved_tensors, strict=True))
        wanted = {name for name, needed in zip(names, ctx.needs_input_grad, strict=False) if needed}
        wide = {name: t.float() if t is not None and t.is_floating_point() else t for name, t in inputs.items()}
        with torch.autocast("cpu", enabled=False):
            found = rule([gradient.float() for gradient in upstream], wide, wanted, *ctx.attributes)
        gradients = [found[name].to(inputs[name].dtype) if name in wanted else None for name in names]
        return (*gradients, *[None] * len(ctx.attributes))

    torch.library.register_autograd(name, backward, setup_context=save)
