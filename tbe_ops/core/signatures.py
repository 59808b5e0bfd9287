"""An operator's function, written from its declaration with a real signature, docstring and source."""

import inspect
import linecache
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tbe_ops.core.declarations import Attribute, Declaration, default_option

_ANNOTATIONS = {"bool": "bool", "int": "int", "float": "float", "str": "str", "listInt": "int | Sequence[int]"}


def header(declaration: Declaration, tensor_type: str, further: Sequence[str] = ()) -> str:
    """The `def` line and the docstring. `further` are keyword parameters, as source text."""
    positional: list[str] = []
    keywords: list[str] = []
    for each in declaration.inputs:
        annotation = tensor_type + " | None" * (each.optional and tensor_type != "Any")
        (keywords if each.keyword else positional).append(f"{each.name}: {annotation}" + " = None" * each.optional)
    keywords = [*(_parameter(declaration, each) for each in declaration.attributes), *keywords, *further]
    parameters = ", ".join([*positional, *["*"] * bool(keywords), *keywords])
    count = len(declaration.outputs)
    result = tensor_type if count == 1 else f"tuple[{', '.join([tensor_type] * count)}]"
    return f"def {declaration.name}({parameters}) -> {result}:\n    {inspect.cleandoc(declaration.doc)!r}\n"


def arguments(declaration: Declaration) -> tuple[str, str]:
    """Source text for two tuples: the function's inputs, and its options in the order of the attributes."""
    inputs, options = (each.name for each in declaration.inputs), (each.keyword for each in declaration.attributes)
    return f"({''.join(f'{name}, ' for name in inputs)})", f"({''.join(f'{name}, ' for name in options)})"


def define(
    name: str, source: str, module: str, names: Mapping[str, Any], file: Path | None = None
) -> Callable[..., Any]:
    """The function `name` that `source` defines, as if written in `module`. `names` are what else it can see.

    The source is kept in `file`, if one is given, for a reader that is not written in Python.
    """
    names = {"Any": Any, "Sequence": Sequence, **names}
    # A closure, because graph compilers look a function's globals up in its module. They read its source too.
    source = f"def enclose({', '.join(names)}):\n{textwrap.indent(source, '    ')}    return {name}\n"
    path = str(file or f"<{module}.{name}>")
    if file:
        file.write_text(source, encoding="utf-8")
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    scope: dict[str, Any] = {}
    exec(compile(source, path, "exec"), vars(sys.modules[module]), scope)
    function = scope["enclose"](**names)
    function.__qualname__ = name
    return function


def _parameter(declaration: Declaration, attribute: Attribute) -> str:
    annotation = _ANNOTATIONS[attribute.type] + " | None" * attribute.defaults_to_none
    if any(output.dtype_attribute == attribute.name for output in declaration.outputs):
        annotation = "Any"
    return f"{attribute.keyword}: {annotation}" + ("" if attribute.is_required else f" = {default_option(attribute)!r}")
