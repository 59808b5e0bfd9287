"""Whether a patched cell may use an operator, decided at each call, or in a graph as it compiles."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import mindspore as ms
from mindspore import nn, ops
from mindspore._c_expression.amp import get_curr_amp_strategy

from tbe_ops.core.binding import Layout
from tbe_ops.mindspore import nodes

_HOOKS = "_forward_pre_hook", "_forward_hook", "_backward_pre_hook", "_backward_hook"
_WRAPPERS = "_recompute_cell", "_shard_fn", "_saved_tensors_pack_hook", "has_bprop", "_dynamic_shape_inputs"
_PLAIN = int, float, str, type(None)
_NARROWED = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
_OF_ANY_CELL = {*vars(nn.Cell()), *dir(nn.Cell), *_NARROWED, "arguments_key", "_func_graph_flags"}


class Site(Protocol):
    """A place in a cell where an operator can do the work."""

    @property
    def operator(self) -> str: ...

    @property
    def path(self) -> str:
        """The child whose work it does, or nothing for the cell's own."""

    def obstacle(self, cell: nn.Cell, layouts: Sequence[Layout] | None) -> str | None:
        """Why it cannot, for these inputs. With None, for inputs in the dtype that the cell is made for."""


class Guard(ops.PrimitiveWithInfer):
    """`guard(index, *tensors)` tells whether that site of the cell serves these tensors."""

    def __init__(self, cell: nn.Cell, sites: Sequence[Site]) -> None:
        super().__init__("TbeGuard")
        self.set_const_prim(True)
        self.add_prim_attr("forbid_reuse_result", True)
        self.cell, self.sites = cell, tuple(sites)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Guard":
        return Guard(memo[id(self.cell)], self.sites)

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, (self.cell, self.sites)

    def __call__(self, index: int, *tensors: Any) -> bool:
        if not all(isinstance(each, ms.Tensor) and each.device.startswith("CPU") for each in tensors):
            return False
        layouts = [Layout(nodes.dtype_name(each.dtype), each.shape) for each in tensors]
        return self._serves(index, layouts)

    def __infer__(self, index: dict[str, Any], *tensors: dict[str, Any]) -> dict[str, Any]:
        serves = all(isinstance(each["dtype"], ms.dtype.TensorType) for each in tensors) and self._serves(
            index["value"], [Layout(nodes.dtype_name(x["dtype"].element_type()), tuple(x["shape"])) for x in tensors]
        )
        return {"dtype": None, "shape": None, "value": serves}

    def _serves(self, index: int, layouts: Sequence[Layout]) -> bool:
        if ms.get_context("device_target") != "CPU":
            return False
        if get_curr_amp_strategy() is not None:  # level "auto" sets the dtype of each stock primitive by its name
            return False
        if any(layout.shape == nodes.UNKNOWN_RANK for layout in layouts):
            return False
        return bool(self.sites) and self.sites[index].obstacle(self.cell, layouts) is None


def is_plain(cell: nn.Cell) -> bool:
    """Whether calling it runs its class's `construct` and nothing else."""
    return "construct" not in vars(cell) and not any(getattr(cell, name, None) for name in _HOOKS + _WRAPPERS)


def float_type(cell: nn.Cell) -> str | None:
    """The dtype to which `to_float` makes the cell cast the inputs of its primitives."""
    flags = cell.get_flags()
    return next((dtype for flag, dtype in _NARROWED.items() if flags.get(flag)), None)


def layout_of(weight: Any) -> Layout | None:
    return None if weight is None else Layout(nodes.dtype_name(weight.dtype), weight.shape)


def own_attributes(cell: nn.Cell) -> dict[str, Any]:
    return {name: value for name, value in vars(cell).items() if name not in _OF_ANY_CELL}


def settings(cell: nn.Cell) -> tuple[tuple[str, Any], ...]:
    """What a cell's code may read of it and of its class, besides tensors: an epsilon, a method, a configuration."""
    bases = type(cell).__mro__[: type(cell).__mro__.index(nn.Cell)]
    names = {name for base in bases for name, value in vars(base).items() if not isinstance(value, property)}
    names = (names | own_attributes(cell).keys()) - _OF_ANY_CELL
    return tuple((name, _state(getattr(cell, name))) for name in sorted(names) if not name.startswith("__"))


def _state(value: Any) -> Any:
    """Equal for a value and its copy, until either is changed."""
    if isinstance(value, _PLAIN):
        return value
    if inspect.isroutine(value):
        return getattr(value, "__func__", value)
    if isinstance(value, ops.Primitive):
        return value.name, value.init_attrs
    if isinstance(value, list | tuple):
        return [*map(_state, value)]
    members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return type(value), {name: each for name, each in members.items() if isinstance(each, _PLAIN)}


def still_has(cell: nn.Cell, found: tuple[tuple[str, Any], ...]) -> bool:
    return all(_state(getattr(cell, name, None)) == value for name, value in found)
