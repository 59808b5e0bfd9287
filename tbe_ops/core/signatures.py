"""An operator's function, written from its declaration with a real signature, docstring and source."""

import inspect
import linecache
from collections.abc import Callable, Mapping, Sequence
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


def define(name: str, source: str, module: str, names: Mapping[str, Any]) -> Callable[..., Any]:
    """The function `name` that `source` defines, with `names` as its globals. Pickle will look for it in `module`."""
    path = f"<{module}.{name}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)  # graph compilers read it
    scope = {"__name__": module, "Any": Any, "Sequence": Sequence, **names}
    exec(compile(source, path, "exec"), scope)
    return scope[name]


def _parameter(declaration: Declaration, attribute: Attribute) -> str:
    annotation = _ANNOTATIONS[attribute.type] + " | None" * attribute.defaults_to_none
    if any(output.dtype_attribute == attribute.name for output in declaration.outputs):
        annotation = "Any"
    return f"{attribute.keyword}: {annotation}" + ("" if attribute.is_required else f" = {default_option(attribute)!r}")
