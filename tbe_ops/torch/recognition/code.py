"""Reading the functions of a class, and making copies of them."""

import functools
import inspect
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn

from tbe_ops.torch.recognition.probing import Unrecognised

Function = Callable[..., Any]


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that it mentions."""
    return set(code.co_names).union(*(names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def inner(function: Function) -> Any:
    """Below its decorators."""
    return inspect.unwrap(function)


def methods(kind: type, entry: str = "forward") -> dict[str, Function]:
    """That one, and the methods that it leads to."""
    found: dict[str, Function] = {}
    waiting = [entry]
    while waiting:
        name = waiting.pop()
        method = inspect.getattr_static(kind, name, None)
        is_own = name not in found and method is not getattr(nn.Module, name, None)
        if is_own and isinstance(method, FunctionType) and isinstance(inner(method), FunctionType):
            found[name] = method
            waiting += sorted(names_in(inner(method).__code__))
    return found


def names_below(function: Function) -> set[str]:
    """Those in the function, and in the functions of its module that it leads to."""
    scope, names = inner(function).__globals__, set[str]()
    waiting = [function]
    while waiting:
        new = names_in(inner(waiting.pop()).__code__) - names
        names |= new
        called = [scope[name] for name in new if isinstance(scope.get(name), FunctionType)]
        waiting += [each for each in called if getattr(inner(each), "__globals__", None) is scope]
    return names


@functools.cache
def names_in_methods(kind: type) -> frozenset[str]:
    bases = [base for base in kind.__mro__ if issubclass(base, nn.Module)]  # which `super()` may reach
    return frozenset().union(*(names_below(method) for base in bases for method in methods(base).values()))


def copy_of(function: Any, *, code: Any = None, scope: Any = None, cells: Any = None) -> Function:
    code = code or function.__code__
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)) | (cells or {})
    closure = tuple(cells[name] for name in code.co_freevars)
    copy = FunctionType(code, scope or function.__globals__, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def with_inner(function: Any, replacement: Function) -> Function:
    """A copy of a function's decorators around another function."""
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None:
        return replacement
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    holders = [name for name, cell in cells if cell == CellType(wrapped)]
    if not holders:
        raise Unrecognised(f"its {function.__name__} has a decorator that cannot be copied")
    below = with_inner(wrapped, replacement)
    copy = copy_of(function, cells=dict.fromkeys(holders, CellType(below)))
    copy.__wrapped__ = below  # type: ignore[attr-defined]
    return copy
