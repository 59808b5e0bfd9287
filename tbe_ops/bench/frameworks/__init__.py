"""The frameworks suite. Each framework has a module here, imported only when it is to run."""

from collections.abc import Callable
from typing import Any

DIRECT, IN_GRAPH, PATCHED, STOCK = "direct", "in graph", "patched", "stock"
INFERENCE, TRAINING = "inference", "training"


def chain(function: Callable[[Any], Any], nodes: int) -> Callable[[Any], Any]:
    """`function`, applied so many times to its own result."""

    def chained(x: Any) -> Any:
        for _ in range(nodes):
            x = function(x)
        return x

    return chained
