"""`tbe.common.context.op_context`: the compilation of one operator, which its caller opens."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tbe_ops.emulator.tbe.kernel import AxisMap
from tbe_ops.emulator.tbe.refusal import refusal
from tbe_ops.emulator.tbe.state import current

__all__ = ["OpContext", "get_context"]

Pattern = str | Callable[[Any], str] | None  # a name, or a function from the outputs to one


@dataclass
class ComputeScope:
    """One `with tbe.dsl.compute():` block."""

    axis_map: AxisMap | None = None


@dataclass
class OperatorState:
    """What the calls of one entry function tell each other."""

    registered_pattern: Pattern = None
    classify_mode: str | None = None
    axis_maps: dict[int, AxisMap] = field(default_factory=dict)  # of the variants, by their `variant_key`
    tiling_variables: list[str] = field(default_factory=list)
    scope: ComputeScope | None = None


def variant_key(classify_mode: str | None) -> str:
    """The entry of the dicts from `classify` by which `variable_shape` knows their variant."""
    return "norm_pattern" if classify_mode == "norm" else "_variant"


class OpContext:
    def __init__(self, op_mode: str | None = None) -> None:
        self._op_mode = op_mode
        self._compile_info: dict[str, Any] = {}
        self._additions: dict[str, Any] = {}
        self._operator = OperatorState()
        self._workspaces: list[tuple[str, int, int]] = []

    def __enter__(self) -> "OpContext":
        current()._op_contexts.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        current()._op_contexts.pop()

    def get_op_mode(self) -> str | None:
        return self._op_mode

    def add_compile_info(self, k: str, v: Any) -> None:
        self._compile_info[k] = v

    def get_compile_info(self, k: str | None = None) -> Any:
        return self._compile_info if k is None else self._compile_info.get(k)

    def add_workspace(self, name: str, size: int = -1, addr_type: int = 0) -> None:
        self._workspaces.append((name, size, addr_type))

    def get_workspaces(self) -> list[tuple[str, int, int]]:
        return self._workspaces

    def add_addition(self, key: str, value: Any) -> None:
        self._additions[key] = value

    def get_addition(self, key: str) -> Any:
        return self._additions.get(key)


def get_context() -> OpContext | None:
    contexts = current()._op_contexts
    return contexts[-1] if contexts else None


def op_mode() -> str | None:
    context = get_context()
    return context.get_op_mode() if context else None


def is_unified() -> bool:
    """Whether the unified scheduler is at work. Otherwise it is the classic one, which knows only fixed shapes."""
    return op_mode() in ("dynamic", "static")


def operator_state(call: str) -> OperatorState:
    """The state for a call that belongs to the unified scheduler."""
    context = get_context()
    if context is None or not is_unified():
        raise refusal(
            f'{call} is not for the classic scheduler; call it inside OpContext("dynamic") or OpContext("static")'
        )
    return context._operator


def compute_scope(call: str) -> ComputeScope:
    scope = operator_state(call).scope
    if scope is None:
        raise refusal(f"{call} needs a variant begun by `with tbe.dsl.compute():`")
    return scope
