"""`torch.vmap` over any of an operator's inputs.

`ROW_INPUTS` in its torch_rules.py names the inputs that, like all the outputs, may get a further leading axis of
independent rows. If only those are batched, one call serves the batch. Otherwise there is a call for each sample.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tbe_ops.operators.registry import Operator
from tbe_ops.torch.tensors import as_tuple, split_arguments


def rule(operator: Operator, overload: Any, infer: Callable[..., Any]) -> Callable[..., Any]:
    declaration = operator.declaration
    are_rows = [each.name in getattr(operator.part("torch_rules"), "ROW_INPUTS", ()) for each in declaration.inputs]

    def batched(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        (inputs, values), size = split_arguments(declaration, arguments), info.batch_size
        places: list[tuple[Any, Any, bool]] = list(zip(inputs, dims, are_rows, strict=False))
        # The checks of one sample, which may be stricter than those of the batch. Also the shapes for an empty one.
        like = as_tuple(infer(*[_example(tensor, dim) for tensor, dim, _ in places], *values))
        if all(is_rows or dim is None for _, dim, is_rows in places):
            shifted = [
                _shifted(value) if each.axes_of else value
                for each, value in zip(declaration.attributes, values, strict=True)
            ]
            together = [_leading(tensor, dim, size) if is_rows else tensor for tensor, dim, is_rows in places]
            results = as_tuple(overload(*together, *shifted))
        elif size == 0:
            results = tuple(each.new_empty(0, *each.shape) for each in like)
        else:
            columns = [[tensor] * size if dim is None else tensor.unbind(dim) for tensor, dim, _ in places]
            samples = [as_tuple(overload(*sample, *values)) for sample in zip(*columns, strict=True)]
            results = tuple(map(torch.stack, zip(*samples, strict=True)))
        return (results, (0,) * len(results)) if len(results) > 1 else (results[0], 0)

    return batched


def _example(tensor: Any, dim: int | None) -> Tensor | None:
    return tensor if dim is None else tensor.new_empty(tensor.shape[:dim] + tensor.shape[dim + 1 :])


def _leading(tensor: Tensor | None, dim: int | None, size: int) -> Tensor | None:
    if tensor is None:
        return None
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _shifted(axes: Any) -> Any:
    return tuple(map(_shifted, axes)) if isinstance(axes, tuple) else axes + (axes >= 0)
