"""What MindSpore's mixed precision must be told of our functions and cells. It has no public way to be told.

Level O1 and white lists rewrite a model from its source, with that of its cells' bases and of the functions it calls.
"""

import functools
from typing import Any

from mindspore import nn, ops
from mindspore.rewrite.common import namespace
from mindspore.rewrite.parsers.assign_parser import AssignParser
from mindspore.rewrite.parsers.class_def_parser import ClassDefParser
from mindspore.train import amp

from tbe_ops.mindspore import functions, operands

# The rewriter would copy these without the names that they use.
AssignParser._function_parse_black_list += [*functions.FUNCTIONS.values(), operands.suited, operands.in_dtype]


def _last_base(stock: type[nn.Cell]) -> Any:
    """A base at which the rewriter stops. Its copy of `stock` as a base would clash with its copy of a stock cell."""

    @functools.wraps(stock.__init__)
    def initialise(self: nn.Cell, *args: Any, **kwargs: Any) -> None:
        is_copy = not args and not kwargs and not type(self).__module__.startswith("tbe_ops.")
        (nn.Cell if is_copy else stock).__init__(self, *args, **kwargs)  # a copy is filled from its original

    base = type(f"Stock{stock.__name__}", (stock,), {"__init__": initialise, "__module__": __name__})
    ClassDefParser.final_networks.append(base)
    return base


StockDense: Any = _last_base(nn.Dense)
StockLayerNorm: Any = _last_base(nn.LayerNorm)


def leave_whole(*kinds: type[nn.Cell]) -> None:
    """The rewriter has nothing to narrow in these cells, and its copy of one would clash with that of a subclass."""
    namespace._subtree_black_list.extend(kinds)


def narrow(kind: type[nn.Cell]) -> None:
    """Level O1 is to run this cell in 16 bits, as it does `nn.Dense`."""
    amp.AMP_WHITE_LIST.append(kind)


class _OutputTo16(amp._OutputTo16):
    """Level O2 and black lists put this around a cell that stays in float32. MindSpore's own takes a single result."""

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        result = self._backbone(*args, **kwargs)
        if isinstance(result, tuple):
            return ops.functional.mixed_precision_cast(self.dtype, result)
        return ops.cast(result, self.dtype)


amp._OutputTo16 = _OutputTo16
