"""The functions that CANN looks for in an operator's file, registered and checked as the operator is declared.

Each takes the inputs, the outputs, the attributes and `kernel_name`, in that order, and gets the declared defaults.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable

from tbe.common.register import register_op_compute, register_operator
from tbe.common.utils import para_check

from .checks import check_declared
from .declaration import Declaration
from .errors import UnsupportedError

Function = Callable[..., Any]

_ATTRIBUTE_KINDS = {"bool": "BOOL", "int": "INT", "float": "FLOAT", "str": "STR", "listInt": "LIST_INT"}


def compute(declaration: Declaration) -> Callable[[Function], Function]:
    """For the function that defines the operator on `tvm.Tensor`s. The CPU's kernel is made from it too."""
    # CANN's fusion with neighbours would classify the operator again, without what its entry function knows.
    register = register_op_compute(declaration.op_type, op_mode="dynamic", support_fusion=False)
    return lambda function: register(_with_defaults(declaration, function))


def entry(declaration: Declaration) -> Callable[[Function], Function]:
    """For the function that builds the kernel. It runs only on arguments that the declaration allows."""
    kinds = [para_check.OPTION_INPUT if each.optional else para_check.REQUIRED_INPUT for each in declaration.inputs]
    kinds += [para_check.REQUIRED_OUTPUT] * len(declaration.outputs)
    for each in declaration.attributes:
        kinds += [
            getattr(para_check, f"{'REQUIRED' if each.is_required else 'OPTION'}_ATTR_{_ATTRIBUTE_KINDS[each.type]}")
        ]

    def decorate(function: Function) -> Function:
        build = para_check.check_op_params(*kinds, para_check.KERNEL_NAME)(_with_defaults(declaration, function))

        @functools.wraps(function)
        def checked_build(*args: Any, **kwargs: Any) -> Any:
            *arguments, kernel_name = _bound(declaration, args, kwargs)
            return build(*_checked(declaration, arguments), kernel_name)

        return register_operator(declaration.op_type)(checked_build)

    return decorate


def support_check(declaration: Declaration, check: Function = lambda *arguments: None) -> Function:
    """`check_supported`. After the declared checks, `check` gets the same arguments and may raise UnsupportedError."""

    def check_supported(*arguments: Any) -> tuple[bool, str]:
        try:
            check(*_checked(declaration, list(arguments)))
        except UnsupportedError as error:
            return False, str(error)
        return True, ""

    return as_cann_calls_it(declaration, check_supported)


def as_cann_calls_it(declaration: Declaration, function: Function) -> Function:
    """`function` takes every argument by position, but for `kernel_name`. The result has the operator's signature."""

    def called(*args: Any, **kwargs: Any) -> Any:
        return function(*_bound(declaration, args, kwargs)[:-1])

    called.__signature__ = _signature(declaration)  # type: ignore[attr-defined]  # CANN looks at it
    return called


@functools.lru_cache(None)
def _signature(declaration: Declaration) -> inspect.Signature:
    parameter = functools.partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = [parameter(tensor.name) for tensor in declaration.tensors]
    parameters += [
        parameter(each.name) if each.is_required else parameter(each.name, default=each.default)
        for each in declaration.attributes
    ]
    return inspect.Signature([*parameters, parameter("kernel_name", default=declaration.stem)])


def _with_defaults(declaration: Declaration, function: Function) -> Function:
    declared = _signature(declaration).parameters
    if list(inspect.signature(function).parameters) != list(declared):
        raise TypeError(f"{function.__name__} must take ({', '.join(declared)}), as {declaration.op_type} is declared")
    function.__defaults__ = tuple(each.default for each in declared.values() if each.default is not each.empty)
    return function


def _bound(declaration: Declaration, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    call = _signature(declaration).bind(*args, **kwargs)
    call.apply_defaults()
    return list(call.args)


def _checked(declaration: Declaration, arguments: list[Any]) -> list[Any]:
    tensors = {tensor.name: given for tensor, given in zip(declaration.tensors, arguments)}
    attributes = {
        each.name: each.checked(value) for each, value in zip(declaration.attributes, arguments[len(tensors) :])
    }
    check_declared(declaration, tensors, attributes)
    return [*tensors.values(), *attributes.values()]
