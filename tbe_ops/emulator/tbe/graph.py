"""Tensors as operator code sees them, and the Apache `te` graph behind them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tbe_ops.emulator.apache_tvm import te, tirx, tvm
from tbe_ops.emulator.tbe.expr import IterVar, Node, PrimExpr, as_refusal, constant, dtype_of, unwrap, wrap
from tbe_ops.emulator.tbe.refusal import refusal

INDEX = "int64"

# The `te` tag of a node says what made it. Only DSL calls make nodes that `auto_schedule` knows.
PLACEHOLDER = "placeholder"
ELEWISE = "elewise"
CAST = "cast"
BROADCAST = "broadcast"
REDUCE = "reduce"
SET_VALUE = "set_value"
HAND_WRITTEN = "hand_written"


class Array(Sequence):
    """TVM's read-only sequence. As in CANN it is no list or tuple, and a slice of it is a list."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = list(items)

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)


@dataclass(frozen=True)
class Operation:
    name: str
    attrs: Mapping[str, Any]


class Tensor:
    def __init__(self, tensor: te.Tensor, attrs: Mapping[str, Any] | None = None) -> None:
        self._tensor = tensor
        self.op = Operation(str(tensor.op.name), {key: _as_attribute(value) for key, value in (attrs or {}).items()})

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def dtype(self) -> str:
        return str(self._tensor.dtype)

    @property
    def shape(self) -> Array:
        return Array(wrap(dim) for dim in self._tensor.shape)

    @property
    def ndim(self) -> int:
        return len(self._tensor.shape)

    def __call__(self, *indices: object) -> PrimExpr:
        if len(indices) != self.ndim:
            raise refusal(f"{self!r} needs {self.ndim} indices, got {len(indices)}")
        return wrap(self._tensor(*(as_index(index) for index in indices)))

    def __getitem__(self, indices: object) -> PrimExpr:
        return self(*indices) if isinstance(indices, tuple) else self(indices)

    def __repr__(self) -> str:
        return f"Tensor({self.name}, shape={self.shape}, dtype={self.dtype})"


def _as_attribute(value: Any) -> Any:
    """An attribute as TVM hands it back: numbers become constants and lists become arrays."""
    if isinstance(value, list | tuple):
        return Array(_as_attribute(item) for item in value)
    if isinstance(value, int | float):
        return wrap(unwrap(value, INDEX if type(value) is int else None))
    return value


def to_te(value: Tensor | PrimExpr) -> Any:
    """The Apache TVM object behind a tensor, an expression or a reduction axis."""
    if isinstance(value, Tensor):
        return value._tensor
    return value._axis if isinstance(value, IterVar) else unwrap(value)


def as_index(value: object) -> Node:
    node = unwrap(value, INDEX if isinstance(value, int) else None)
    if not dtype_of(node).startswith(("int", "uint")):
        raise refusal(f"an index or a dimension must be an integer, got {value!r}")
    return constant(node.value, INDEX) if isinstance(node, tirx.IntImm) else node


def as_shape(shape: object) -> list[Node]:
    if not isinstance(shape, list | tuple | Array):
        raise refusal(f"a shape must be a list or a tuple, got {type(shape).__name__}")
    dims = [as_index(dim) for dim in shape]
    if any(isinstance(dim, tirx.IntImm) and dim.value < 0 for dim in dims):
        raise refusal(f"the shape {list(shape)} has a negative dimension; an unknown one must be a variable")
    return dims


def make_node(tag: str, name: str, shape: Sequence[Node], body: Callable[..., Node]) -> te.Tensor:
    with as_refusal(name):
        return te.compute(tuple(shape), lambda *indices: body(*indices), name=name, tag=tag)


def kind_of(tensor: te.Tensor) -> str:
    return PLACEHOLDER if isinstance(tensor.op, te.PlaceholderOp) else str(tensor.op.tag)


def same_dim(a: Node, b: Node) -> bool:
    return bool(a.same_as(b) or tvm.sym.Analyzer().can_prove_equal(a, b))


def same_shape(a: Sequence[Node], b: Sequence[Node]) -> bool:
    return len(a) == len(b) and all(map(same_dim, a, b))


def describe_shape(shape: Sequence[Node]) -> str:
    return repr([wrap(dim) for dim in shape])


def walk(outputs: Iterable[te.Tensor]) -> list[te.Tensor]:
    """Every tensor that `outputs` depend on, once each, in the order of a depth-first search from them."""
    found: dict[te.Tensor, None] = {}
    pending = list(outputs)[::-1]
    while pending:
        tensor = pending.pop()
        if tensor not in found:
            found[tensor] = None
            pending.extend(list(tensor.op.input_tensors)[::-1])
    return list(found)
