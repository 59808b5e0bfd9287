"""`tbe.common.register`. Registrations last for the process, like the modules that make them."""

import functools
from collections.abc import Callable
from typing import Any

from tbe_ops.emulator.tbe.common.op_context import Pattern, get_context
from tbe_ops.emulator.tbe.refusal import not_emulated, refusal

__all__ = ["OpCompute", "Operator", "get_op_compute", "get_operator", "register_op_compute", "register_operator"]

Function = Callable[..., Any]


class OpCompute:
    def __init__(self, support_fusion: bool, func: Function) -> None:
        self._support_fusion = support_fusion
        self._func = func

    def if_support_fusion(self) -> bool:
        return self._support_fusion

    def get_func(self) -> Function:
        return self._func


class Operator:
    def __init__(self, pattern: Pattern, func: Function) -> None:
        self._pattern = pattern
        self._func = func

    def get_pattern(self) -> Pattern:
        return self._pattern

    def get_func(self) -> Function:
        return self._func


_computes: dict[tuple[str, str], OpCompute] = {}
_operators: dict[str, Operator] = {}


def _check_type(op_type: object) -> None:
    if not isinstance(op_type, str):
        raise refusal(f"op_type must be a string, got {op_type!r}")


def register_op_compute(
    op_type: str, op_mode: str = "dynamic", support_fusion: bool = True, **kwargs: Any
) -> Callable[[Function], Function]:
    _check_type(op_type)
    if kwargs:
        raise not_emulated(f"register_op_compute's {', '.join(kwargs)}")

    def register(function: Function) -> Function:
        _computes[op_type, op_mode] = OpCompute(support_fusion, function)
        return function

    return register


def get_op_compute(op_type: str, op_mode: str = "dynamic") -> OpCompute | None:
    _check_type(op_type)
    return _computes.get((op_type, op_mode))


def register_operator(
    op_type: str, pattern: Pattern = None, trans_bool_to_s8: bool = True
) -> Callable[[Function], Function]:
    _check_type(op_type)

    def register(function: Function) -> Function:
        @functools.wraps(function)
        def entry(*args: Any, **kwargs: Any) -> Any:
            if context := get_context():
                context._operator.registered_pattern = pattern
            return function(*args, **kwargs)

        _operators[op_type] = Operator(pattern, entry)
        return entry

    return register


def get_operator(op_type: str) -> Operator | None:
    _check_type(op_type)
    return _operators.get(op_type)
