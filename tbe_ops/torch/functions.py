"""Every operator's function on tensors. The arguments mean what they do in `tbe_ops`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from tbe_ops.core import signatures
from tbe_ops.core.declarations import SAME, Attribute, Declaration
from tbe_ops.core.errors import ArgumentError
from tbe_ops.operators.registry import Operator, operators
from tbe_ops.torch.library import CALLS
from tbe_ops.torch.serving import is_under_autocast
from tbe_ops.torch.tensors import dtype_name


def _function(operator: Operator) -> Callable[..., Any]:
    """Its body is plain enough for `torch.compile` to trace. The operator itself checks the arguments."""
    declaration = operator.declaration
    inputs, _ = signatures.arguments(declaration)
    source = signatures.header(declaration, "Tensor")
    if autocast := getattr(operator.part("torch_rules"), f"{operator.name}_autocast", None):
        source += f"    if _is_autocast({declaration.inputs[0].name}):\n        {inputs} = _autocast(*{inputs})\n"
    values = "".join(f"{_conversion(declaration, each)}, " for each in declaration.attributes)
    source += f"    return _call(({values}), {', '.join(each.name for each in declaration.inputs)})\n"
    names = {
        "Tensor": torch.Tensor,
        "_is_autocast": is_under_autocast,
        "_autocast": autocast,
        "_call": CALLS[operator.name],
    }
    names |= {"_integers": _integers, "_dtype": _dtype, "_or_marker": _or_marker}
    return signatures.define(declaration.name, source, __name__, names)


def _conversion(declaration: Declaration, attribute: Attribute) -> str:
    """Source text that makes the operator's argument of the function's."""
    option = attribute.keyword
    for output in declaration.outputs:
        if output.dtype_attribute == attribute.name:
            usual = output.dtypes[0]
            is_input = any(each.name == usual for each in declaration.inputs)
            return f"_dtype({option}, {f'{usual}.dtype' if is_input else repr(usual)})"
    if attribute.defaults_to_none:
        return f"_or_marker({option}, {attribute.default!r}, {f'{declaration.name}: {option}'!r})"
    return {"listInt": f"_integers({option})", "float": f"float({option})"}.get(attribute.type, option)


def _integers(option: Any) -> tuple[int, ...]:
    return tuple(option) if isinstance(option, (tuple, list, range)) else (option,)


def _dtype(option: Any, usual: Any) -> str:
    return SAME if option is None or dtype_name(option) == dtype_name(usual) else dtype_name(option)


def _or_marker(option: Any, marker: Any, label: str) -> Any:
    if option is not None and option == marker:  # as an attribute it would mean None
        raise ArgumentError(f"{label} is {option}; give another value, or None")
    return marker if option is None else option


FUNCTIONS = {name: _function(operator) for name, operator in operators().items()}
globals().update(FUNCTIONS)

if TYPE_CHECKING:

    def __getattr__(function: str) -> Any: ...
