"""A model as the patterns see it: tensors, and steps that compute one tensor each.

A step's inputs are data. What a framework passes as a constant input, such as axes, is an attribute. The kinds:

    add, sub, mul, div, neg, erf, erfc, tanh, sigmoid
    cast        also a plain copy
    power       exponent
    at_least    bound
    mean        axes (from the end and ascending, or None if unknown), keepdims, times (for a sum, the count)
    matmul      the last axis of the first input with a matrix: transpose_w, or `fault` if it is another product
    reshape     also a squeeze or an unsqueeze: shape, which `Graph.add` fills in
    transpose   order
    pick        a slice, a part of a split or a gather: axis, positions (None if unknown); earlier axes stay as they are
    concat      axis
    normalise   a norm without gamma and beta: centre, axes, epsilon
    gelu        approximate
    rotate      RoPE of x, cos, sin and perhaps positions, with heads before tokens: interleaved, rotary_dim
    shape       reads no values
    other       anything else

A node of ours keeps its type as its kind, and its declared attributes.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tbe_ops.core.declarations import UNKNOWN, attributes_from_node, packaged_declarations
from tbe_ops.core.errors import ArgumentError
from tbe_ops.patterns import TensorType
from tbe_ops.patterns.sizes import Resolver

Shape = tuple[Hashable, ...]  # an open size is a symbol; two are equal only if they are for every input

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
OUR_TYPES = {each.op_type: each for each in packaged_declarations().values()}
REACH = 16  # steps. No pattern looks further from where it starts, which keeps the search linear in the graph.


@dataclass(eq=False, repr=False)
class Tensor:
    dtype: str | None
    shape: Shape | None
    value: Any = None  # the framework's; None inside a node that became several steps, and for what is yet to be built
    number: float | None = None  # of a finite constant with one element
    is_output: bool = False
    is_fixed: bool = False  # follows from the weights alone
    step: "Step | None" = None
    readers: list["Step"] = field(default_factory=list)
    place: int = -1  # it can follow only from tensors with a lower place

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def type(self) -> TensorType:
        known = None if self.shape is None else tuple(s if isinstance(s, int) else UNKNOWN for s in self.shape)
        return TensorType(str(self.dtype), known)

    def made_by(self, *kinds: str) -> "Step | None":
        return self.step if self.step and self.step.kind in kinds else None

    def read_by(self, *kinds: str) -> Iterator["Step"]:
        """The steps whose first input it is, directly or through casts."""
        for tensor in (self, *downstream(self, ["cast"])):
            yield from (step for step in tensor.readers if step.kind in kinds and step.inputs[0] is tensor)


@dataclass(frozen=True)
class Origin:
    """A node of the model."""

    node: Any
    name: str = field(compare=False)
    op_type: str = field(compare=False)
    scope: Any = field(compare=False, default=None)  # its subgraph
    waits: bool = field(compare=False, default=False)  # for a control edge
    awaited_by: Sequence["Origin"] = field(compare=False, default=())


@dataclass(eq=False, repr=False)
class Step:
    kind: str
    inputs: Sequence[Tensor]
    output: Tensor
    origin: Origin
    attributes: Mapping[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.attributes[name]


NEW = Origin(None, "", "")  # of a step that a rewrite would have to add


class Graph(ABC):
    """A framework's view adds the steps of each node, in an order in which they could run."""

    def __init__(self, resolver: Callable[[Mapping[str, Sequence[int]]], Resolver]) -> None:
        self.steps: list[Step] = []
        self._resolver = resolver
        self._resolvers: dict[Hashable, Resolver] = {}

    @abstractmethod
    def weights(self, tensor: Tensor) -> np.ndarray | None:
        """The values of a constant or of an input's default, however large."""

    def shape_at(self, tensor: Tensor, shapes: Mapping[str, Sequence[int]]) -> Sequence[int] | None:
        """If the model's inputs have these shapes, with -1 for a size that is still unknown."""
        key = tuple((name, tuple(shape)) for name, shape in shapes.items())
        if key not in self._resolvers:
            self._resolvers[key] = self._resolver(shapes)
        return None if tensor.shape is None else self._resolvers[key].shape(tensor.shape)

    def add(self, origin: Origin, kind: str, inputs: Sequence[Tensor], output: Tensor, **attributes: Any) -> Tensor:
        if kind == "reshape":
            attributes["shape"] = output.shape
        output.step, output.place = Step(kind, inputs, output, origin, attributes), len(self.steps)
        output.is_fixed = not origin.waits and all(tensor.is_fixed for tensor in inputs)
        for tensor in dict.fromkeys(inputs):
            tensor.readers.append(output.step)
        self.steps.append(output.step)
        return output

    def add_ours(self, origin: Origin, inputs: Sequence[Tensor], output: Tensor, given: Mapping[str, Any]) -> bool:
        """Returns false for a malformed node, which is named elsewhere."""
        declaration = OUR_TYPES[origin.op_type]
        if not sum(not each.optional for each in declaration.inputs) <= len(inputs) <= len(declaration.inputs):
            return False
        if not given.keys() <= {each.name for each in declaration.attributes}:
            return False
        try:
            self.add(origin, origin.op_type, inputs, output, **attributes_from_node(declaration, given))
        except ArgumentError:
            return False
        return True


def like(tensor: Tensor) -> Tensor:
    return Tensor(tensor.dtype, tensor.shape)


def reduction(x: Tensor, axes: Sequence[int] | None, keepdims: bool, *, is_sum: bool) -> dict[str, Any] | None:
    """The attributes of a "mean". None for a sum of an open number of terms."""
    if not x.shape or not axes or not all(-len(x.shape) <= axis < len(x.shape) for axis in axes):
        return None if is_sum else {"axes": None, "keepdims": keepdims, "times": 1}
    axes = tuple(sorted({axis % len(x.shape) - len(x.shape) for axis in axes}))
    counts = [x.shape[axis] for axis in axes] if is_sum else []
    known = [count for count in counts if isinstance(count, int)]
    return {"axes": axes, "keepdims": keepdims, "times": int(np.prod(known))} if known == counts else None


def einsum_product(equation: str) -> dict[str, Any]:
    """The attributes of a "matmul"."""
    if parts := re.fullmatch(r"([\w.]*)(\w),(?:\2(\w)|(\w)\2)->\1(?:\3|\4)", equation.replace(" ", "")):
        labels = parts[1].replace(".", "") + parts[2] + (parts[3] or parts[4])
        if len(set(labels)) == len(labels):
            return {"transpose_w": bool(parts[4])}
    return {"fault": f"{equation} is not a product of the last axis with a matrix"}


def widens(before: str | None, after: str | None) -> bool:
    """Whether a cast keeps every value, and is one that our kernels make anyway."""
    return before == after or (before in HALVES and after in ("float32", "float64"))


def is_lossless(step: Step | None) -> bool:
    return step is not None and step.kind == "cast" and widens(step.inputs[0].dtype, step.output.dtype)


def source(tensor: Tensor) -> Tensor:
    """The tensor before any copy, and any cast that loses nothing."""
    for _ in range(REACH):
        if not tensor.step or not is_lossless(tensor.step):
            break
        tensor = tensor.step.inputs[0]
    return tensor


def upstream(tensor: Tensor, kinds: Collection[str]) -> list[Tensor]:
    """The tensor and what steps of these kinds make it from, nearest first."""
    found = [tensor]
    for each in found:
        if len(found) < 2 * REACH and (step := each.made_by(*kinds)):
            found += [operand for operand in dict.fromkeys(step.inputs) if operand not in found]
    return found


def downstream(tensor: Tensor, kinds: Collection[str]) -> list[Tensor]:
    """What steps of these kinds make from the tensor, nearest first."""
    found = [tensor]
    for each in found:
        if len(found) < 2 * REACH:
            made = [step.output for step in each.readers if step.kind in kinds and step.output not in found]
            found += made[:REACH]
    return found[1:]
