"""The operators and MindSpore's own, each compiled as a graph."""

from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor

import tbe_ops.mindspore as fused
from tbe_ops.operators.registry import operators

Graph = Callable[..., Tensor]


def contenders(operator: str, arguments: dict[str, Any], nodes: int = 1) -> dict[str, Callable[[], object]]:
    """For calls that give every input that is not keyword-only, as the benchmark's workloads do."""
    given = {name: value for name, value in arguments.items() if value is not None}
    options = {name: value for name, value in given.items() if not isinstance(value, np.ndarray)}
    entry = operators()[operator]
    stock = getattr(entry.required_part("mindspore_peers"), operator)
    tensors = [Tensor(given[each.name]) for each in entry.declaration.inputs if not each.keyword]
    function = getattr(fused, operator)

    def ours(x: Tensor, *others: Tensor) -> Tensor:
        for _ in range(nodes):
            x = function(x, *others, **options)
        return x

    def theirs(x: Tensor, *others: Tensor) -> Tensor:
        for _ in range(nodes):
            x = stock(x, *others, **options)
        return x

    def timed(graph: Graph) -> Callable[[], object]:
        compiled = ms.jit(graph)
        return lambda: compiled(*tensors).asnumpy()  # a view, which waits for the result

    return {"in graph": timed(ours), "stock": timed(theirs)}
