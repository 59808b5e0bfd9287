"""Every operator's function. MindSpore compiles their source in GRAPH_MODE, so it keeps to what that compiler reads."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mindspore import Tensor, ops

from tbe_ops.core import signatures
from tbe_ops.core.declarations import Declaration, declarations
from tbe_ops.mindspore import sources
from tbe_ops.mindspore.nodes import call


def _function(declaration: Declaration) -> Callable[..., Any]:
    source = signatures.header(declaration, "Tensor")
    for each, following in reversed(list(itertools.pairwise(declaration.inputs))):
        if each.neutral is not None:  # Ascend takes a node's inputs by position
            source += f"    if {each.name} is None and isinstance({following.name}, Tensor):\n"
            source += f"        {each.name} = _ops.ones_like({following.name}.astype('float32')) * {each.neutral}\n"
    inputs, options = signatures.arguments(declaration)
    source += f"    return _call({declaration.name!r}, {options}, {inputs})\n"
    names = {"Tensor": Tensor, "_ops": ops, "_call": call}
    return sources.define(declaration.name, source, __name__, names)


FUNCTIONS = {name: _function(declaration) for name, declaration in declarations().items()}
globals().update(FUNCTIONS)

if TYPE_CHECKING:

    def __getattr__(function: str) -> Any: ...
