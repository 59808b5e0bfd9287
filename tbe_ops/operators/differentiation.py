"""How a folder's derivatives.py is written: once, for every framework.

Each of its functions takes the framework's `Arrays` and a `Call`, and returns a rule on tensors. MindSpore compiles
the source of that rule, so it keeps to tuples, and to `if` on what the function has settled.

    backward   rule(tensors, upstream) -> a gradient for each declared input, None unless it is wanted.
               `tensors` are the declared inputs and then the outputs. `upstream` has the outputs' gradients; any but
               the first is None if nothing depends on that output. The adapter casts a gradient to its input's dtype.
    tangents   optional, for forward mode: rule(inputs, tangents) -> a tangent for each output, all in float32.
               An input has a tangent if it is wanted, and otherwise None. The adapter reshapes and casts the results.
    composed   of a backward operator: rule(*inputs) -> its outputs, from elementary functions. The framework
               differentiates that, which gives the derivatives of every higher order.

`saved(call)` is optional too, and names the tensors that `backward` reads; the others may be None. Without it, all
tensors are kept until the backward pass.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

Tensor = Any
Tensors = tuple[Tensor, ...]
Rule = Callable[..., Tensors]

PARTS_ON_NPU = 40  # the Vector cores of an Ascend 910B3; any number gives the right sum


@dataclass(frozen=True)
class Call:
    """What is known of a call without its tensors."""

    name: str
    attributes: Mapping[str, Any]  # checked, by their declared names
    wanted: Collection[str] = ()  # the inputs by which it is differentiated; all are given, and floating
    parts: int = 1  # how many partial sums a backward operator makes of a sum over rows


class Arrays(Protocol):
    """A module of the adapter. Beyond these, a rule uses only arithmetic and slices, and never asks for a rank."""

    def operator(self, name: str, /, **attributes: Any) -> Callable[..., Any]:
        """One of ours, outside a rule. It is called with all its declared inputs, None for those that are absent."""

    def wide(self, tensor: Tensor) -> Tensor:
        """In float32."""

    def cast(self, tensor: Tensor, like: Tensor) -> Tensor: ...

    def ones(self, shape: Sequence[Any], like: Tensor) -> Tensor:
        """With the dtype and the device of `like`."""

    def arange(self, count: Any, like: Tensor) -> Tensor:
        """Integers that mix with the sizes of a `shape`, on the device of `like`."""

    def shape(self, tensor: Tensor) -> Sequence[Any]:
        """It is only indexed, or passed on whole."""

    def reshape(self, tensor: Tensor, shape: Sequence[Any]) -> Tensor: ...

    def rows(self, tensor: Tensor) -> Tensor:
        """[..., N] as [M, N], even if it is empty."""

    def merge(self, tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
        """[..., W]: these axes, in the order in which the tensor has them, moved to the end and made one."""

    def unmerge(self, merged: Tensor, like: Tensor, axes: tuple[int, ...]) -> Tensor:
        """Undoes `merge(like, axes)`."""

    def flip(self, tensor: Tensor, axis: int) -> Tensor: ...

    def take_rows(self, table: Tensor, index: Tensor) -> Tensor:
        """table[index]."""

    def add_rows(self, values: Tensor, index: Tensor, count: Any) -> Tensor:
        """[count, W]: values, [B, S, W], summed into the rows that `index` names. That broadcasts to [B, S]."""

    def sum(self, tensor: Tensor, axis: int) -> Tensor:
        """The axis is dropped."""

    def mean(self, tensor: Tensor) -> Tensor:
        """Over the last axis, which stays with size 1."""

    def matmul(self, a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
        """Of two matrices in one dtype."""

    def maximum(self, tensor: Tensor, bound: float, /) -> Tensor: ...
    def minimum(self, tensor: Tensor, bound: float, /) -> Tensor: ...
    def rsqrt(self, tensor: Tensor, /) -> Tensor: ...
    def sigmoid(self, tensor: Tensor, /) -> Tensor: ...
    def exp(self, tensor: Tensor, /) -> Tensor: ...
    def erfc(self, tensor: Tensor, /) -> Tensor: ...
