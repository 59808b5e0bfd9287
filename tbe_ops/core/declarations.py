"""The declarations in impl/declarations/, as the host uses them."""

import pkgutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from tbe_ops.core.arrays import float_dtype
from tbe_ops.core.chips import Chip
from tbe_ops.core.errors import ArgumentError, DtypeError, ToolchainError
from tbe_ops.core.locations import IMPL, import_impl

if TYPE_CHECKING:
    from impl.common import declaration as _language
    from impl.common import errors, forms, shapes
else:
    _language, errors, forms, shapes = (
        import_impl(f"common.{name}") for name in ("declaration", "errors", "forms", "shapes")
    )

Attribute = _language.Attribute
Declaration = _language.Declaration
Input = _language.Input
Operand = _language.Operand
Output = _language.Output
Sizes = shapes.Sizes
DTYPES = _language.FLOATS + _language.INDICES
SAME, UNKNOWN = _language.SAME, shapes.UNKNOWN

Combination = dict[str, tuple[str, str]]  # a dtype and a format for each tensor


@cache
def families() -> dict[str, list[Declaration]]:
    """By the name of the module that declares them."""
    names = (module.name for module in pkgutil.iter_modules([str(IMPL / "declarations")]))
    modules = {name: vars(import_impl(f"declarations.{name}")).values() for name in names}
    found = {name: [each for each in members if isinstance(each, Declaration)] for name, members in modules.items()}
    homes: dict[str, str] = {}
    for family, members in found.items():
        for name in (name for each in members for name in (each.name, each.op_type)):
            if name in homes:
                raise ToolchainError(
                    f"{name} is declared in impl/declarations/{homes[name]}.py and again in {family}.py; "
                    "to use another operator's declaration, import its module"
                )
            homes[name] = family
    return found


@cache
def declarations() -> dict[str, Declaration]:
    """Those with a public function, by its name, in alphabetical order."""
    return {name: each for name, each in packaged_declarations().items() if each.is_public}


@cache
def framework_declarations() -> dict[str, Declaration]:
    """Those that a framework can call: the backward operators too."""
    return {name: each for name, each in packaged_declarations().items() if not each.form_of}


@cache
def packaged_declarations() -> dict[str, Declaration]:
    """Every type that a graph may hold: the backward operators and the chips' forms too."""
    found = sorted((each for family in families().values() for each in family), key=lambda each: each.name)
    return {each.name: each for each in found}


def combinations_on(declaration: Declaration, chip: Chip) -> list[Combination]:
    """Those that the chip runs: none if it lacks the operator."""
    if chip.short_name in declaration.lacking_families:
        return []
    has_bfloat16 = "bf162f32" in chip.intrinsics["vconv"]
    return [
        combination
        for combination in declaration.combinations()
        if all(combination[each.name][0] in each.on_chip for each in declaration.inputs)
        and (has_bfloat16 or all(dtype != "bfloat16" for dtype, _ in combination.values()))
    ]


@contextmanager
def refusing(context: str = "") -> Iterator[None]:
    """What impl/ refuses becomes an ArgumentError, with `context` in front."""
    try:
        yield
    except errors.UnsupportedDtypeError as error:
        raise DtypeError(f"{context}{error}", error.tensor, error.fitting) from None
    except errors.UnsupportedError as error:
        raise ArgumentError(f"{context}{error}") from None


def default_option(attribute: Attribute) -> Any:
    """The attribute's default as the functions spell it."""
    if attribute.defaults_to_none:
        return None
    return attribute.default[0] if attribute.type == "listInt" and len(attribute.default) == 1 else attribute.default


def attributes_from_options(declaration: Declaration, options: Mapping[str, Any]) -> dict[str, Any]:
    """A function's keyword arguments, checked, as a node's attributes. Those left out get their defaults."""
    names_dtype = {output.dtype_attribute for output in declaration.outputs}
    attributes = {}
    for each in declaration.attributes:
        option = options[each.keyword] if each.is_required else options.get(each.keyword, default_option(each))
        option = option.item() if isinstance(option, np.generic) else option
        if option is None and each.defaults_to_none:
            option = each.default
        elif each.name in names_dtype and not (isinstance(option, str) and option == SAME):
            option = float_dtype(option, each.keyword).name
        elif each.defaults_to_none and each.type == "int" and type(option) is int and option == each.default:
            raise ArgumentError(f"{each.keyword} is {option}; it must be at least {each.least}, or None")
        with refusing():
            attributes[each.name] = each.checked(option, each.keyword)
    return attributes


def attributes_from_node(declaration: Declaration, given: Mapping[str, Any]) -> dict[str, Any]:
    """A graph node's attributes, checked and completed. A graph may hold a bool as an integer."""
    attributes = {}
    for each in declaration.attributes:
        if each.is_required and each.name not in given:
            raise ArgumentError(f"the attribute {each.name} is missing")
        value = given.get(each.name, each.default)
        with refusing():
            attributes[each.name] = each.checked(bool(value) if each.type == "bool" else value)
    return attributes


def options_from_attributes(declaration: Declaration, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """A node's attributes as the function's keyword arguments."""
    attributes = attributes_from_node(declaration, attributes)
    return {
        each.keyword: default_option(each) if attributes[each.name] == each.default else attributes[each.name]
        for each in declaration.attributes
    }
