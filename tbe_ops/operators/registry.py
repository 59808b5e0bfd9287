"""The operators: each declaration with its public function and the modules of its folder."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tbe_ops.backends.dispatch import DEFAULT_SOC, Dispatcher
from tbe_ops.core import signatures
from tbe_ops.core.binding import Binding, Inference, Layout, bind_declared, check_plain, infer
from tbe_ops.core.chips import find_chip
from tbe_ops.core.declarations import UNKNOWN, Declaration, attributes_from_options, families, packaged_declarations
from tbe_ops.core.errors import ArgumentError, ToolchainError

if TYPE_CHECKING:
    from tbe_ops.backends.sim.binaries import Launchable

HOST_PARAMETERS = ("out: Any = None", "backend: str = 'cpu'", f"soc: str = {DEFAULT_SOC!r}")


class Operator:
    def __init__(self, declaration: Declaration, family: str) -> None:
        self.declaration, self.family, self.name = declaration, family, declaration.name
        self._binding = self.part("binding")
        self.function = self._public_function()

    def part(self, module: str) -> ModuleType | None:
        """A module of the operator's folder, if it has one of this name."""
        folder = f"{__package__}.{self.family}"
        is_there = importlib.util.find_spec(folder) and importlib.util.find_spec(f"{folder}.{module}")
        return importlib.import_module(f"{folder}.{module}") if is_there else None

    def required_part(self, module: str) -> ModuleType:
        if found := self.part(module):
            return found
        raise ToolchainError(f"{self.name} has no tbe_ops/operators/{self.family}/{module}.py")

    def bind(self, inputs: Sequence[Layout | None], attributes: Mapping[str, Any]) -> Binding:
        """Check a call and work it out. `attributes` are checked already."""
        if self._binding:
            return self._binding.bind(self.declaration, inputs, attributes)
        check_plain(**{each.name: layout for each, layout in zip(self.declaration.inputs, inputs, strict=True)})
        return bind_declared(self.declaration, inputs, attributes)

    def infer(self, inputs: Sequence[Layout | None], attributes: Mapping[str, Any]) -> Inference:
        """Check as much of a call as its known sizes allow, and describe its outputs."""
        if not any(layout and UNKNOWN in layout.shape for layout in inputs):
            self.bind(inputs, attributes)  # for the operator's own limits
        return infer(self.declaration, inputs, attributes)

    def bind_call(self, inputs: Sequence[Layout | None], options: Mapping[str, Any]) -> Binding:
        """`bind`, from the public function's keyword arguments."""
        return self.bind(inputs, attributes_from_options(self.declaration, options))

    def build(
        self, inputs: Sequence[Layout | None], options: Mapping[str, Any], soc: str, *, dynamic: bool = True
    ) -> "Launchable":
        """The chip's kernel for a call of the public function. Absent inputs at the end may be left out."""
        from tbe_ops.backends.sim import binaries  # takes a while to import

        inputs = [*inputs, *[None] * (len(self.declaration.inputs) - len(inputs))]
        return binaries.build(
            self.declaration, inputs, self.bind_call(inputs, options), find_chip(soc), dynamic=dynamic
        )

    def _bind_arguments(self, declaration: Declaration, *arguments: Any) -> Binding:
        count, keywords = len(declaration.inputs), (each.keyword for each in declaration.attributes)
        return self.bind_call(arguments[:count], dict(zip(keywords, arguments[count:], strict=True)))

    def _public_function(self) -> Callable[..., Any]:
        declaration = self.declaration
        dispatcher = Dispatcher(declaration.stem, self._bind_arguments, works_in_place=declaration.works_in_place)
        arguments = ", ".join(signatures.arguments(declaration))
        if without_copies := getattr(self._binding, "without_copies", None):
            arguments = f"*_without_copies({arguments})"
        source = signatures.header(declaration, "Any", HOST_PARAMETERS)
        source += f"    return _call({arguments}, out, backend, soc){'[0]' * (len(declaration.outputs) == 1)}\n"
        names = {"_call": dispatcher.call, "_without_copies": without_copies}
        return signatures.define(declaration.name, source, "tbe_ops", names)


@functools.cache
def operators() -> dict[str, Operator]:
    """Those with a public function, by its name."""
    return {name: operator for name, operator in packaged_operators().items() if operator.declaration.is_public}


@functools.cache
def framework_operators() -> dict[str, Operator]:
    """Those that a framework can call: the backward operators too."""
    return {name: operator for name, operator in packaged_operators().items() if not operator.declaration.form_of}


@functools.cache
def packaged_operators() -> dict[str, Operator]:
    """The backward operators and the chips' forms too."""
    family_of = {each.name: family for family, members in families().items() for each in members}
    return {name: Operator(declaration, family_of[name]) for name, declaration in packaged_declarations().items()}


def parts(module: str) -> list[ModuleType]:
    """The module of this name from every folder that has one."""
    return list(dict.fromkeys(filter(None, (operator.part(module) for operator in operators().values()))))


def operator_of(op_type: str) -> Operator:
    for operator in packaged_operators().values():
        if operator.declaration.op_type == op_type:
            return operator
    raise ArgumentError(f"there is no operator type {op_type!r}")


def find_operator(name: str) -> Operator:
    """By a name as typed on a command line."""
    operator = operators().get(name.replace("-", "_"))
    if operator is None:
        raise ArgumentError(f"there is no operator {name!r}; choose from {', '.join(operators())}")
    return operator
