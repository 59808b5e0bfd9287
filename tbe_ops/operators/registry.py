"""The operators, found through their op_info files."""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.op_schema import OpSchema, load_schemas

if TYPE_CHECKING:
    from tbe_ops.backends.dispatch import Dispatcher
    from tbe_ops.core.binding import Binding, Layout


@dataclass(frozen=True)
class Operator:
    name: str
    stem: str
    function: Callable[..., Any]
    schema: OpSchema
    dispatcher: "Dispatcher"

    def options(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """A graph node's attributes as the public function's keyword arguments."""
        options = {}
        for attribute in self.schema.attributes:
            value = attributes.get(attribute.name, attribute.default)
            value = {"listInt": tuple, "bool": bool}.get(attribute.type, lambda same: same)(value)
            if value != attribute.default:  # the function may spell its default differently
                options["axis" if attribute.name == "axes" else attribute.name] = value
        return options

    def bind(self, layouts: Sequence["Layout | None"], options: Mapping[str, Any]) -> "Binding":
        """Check a call and work it out, from its inputs' layouts and the public function's keyword arguments."""
        parameters = inspect.signature(self.function).parameters
        others = {"out", "backend", "soc", *(tensor.name for tensor in self.schema.inputs)}
        names = [name for name in parameters if name not in others]
        absent = [None] * (len(self.schema.inputs) - len(layouts))
        values = tuple(options.get(name, parameters[name].default) for name in names)
        return self.dispatcher.bind((*layouts, *absent), values)


def operator_of(op_type: str) -> Operator:
    for operator in operators().values():
        if operator.schema.op_type == op_type:
            return operator
    raise ArgumentError(f"there is no operator type {op_type!r}")


def public_name(stem: str) -> str:
    return stem.removeprefix("fused_")


@functools.cache
def operators() -> dict[str, Operator]:
    """By public name."""
    found = {}
    for stem, schema in load_schemas().items():
        name = public_name(stem)
        module = importlib.import_module(f"tbe_ops.operators.{stem}")
        found[name] = Operator(name, stem, getattr(module, name), schema, module.DISPATCHER)
    return found
