"""Source text for a function that has none, such as one typed at the prompt.

A function without branches is run on symbols, which write down all that is done to them.
"""

import builtins
import dis
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

from tbe_ops.torch.recognition import code

# Instructions that go straight on, and do nothing to a value that a symbol would not notice.
_STRAIGHT = re.compile(
    r"RESUME|NOP|PUSH_NULL|PRECALL|KW_NAMES|CALL(_KW|_METHOD|_FUNCTION|_FUNCTION_KW)?|RETURN_VALUE|POP_TOP|SWAP|ROT_TWO"
    r"|LOAD_(FAST\w*|CONST|SMALL_INT|GLOBAL|ATTR|METHOD)|STORE_FAST\w*|UNPACK_SEQUENCE|BUILD_(TUPLE|LIST|SLICE)"
    r"|BINARY_\w+|UNARY_NEGATIVE"
)
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "pow": "**", "matmul": "@"}


def of(function: Any) -> str | None:
    instructions, original = list(dis.get_instructions(function)), function.__code__
    names = original.co_varnames[: original.co_argcount]
    if names != tuple(inspect.signature(function).parameters) or not function.__name__.isidentifier():
        return None
    if not all(_STRAIGHT.fullmatch(each.opname) and not each.argrepr.endswith("=") for each in instructions):
        return None
    lines: list[str] = []
    counts = (each.argval for each in instructions if each.opname == "UNPACK_SEQUENCE")

    class Symbol:
        def __init__(self, text: str) -> None:
            self.__text = text

        def __repr__(self) -> str:
            return self.__text

        def __getattr__(self, name: str) -> "Symbol":
            return Symbol(f"{self!r}.{name}")

        def __call__(self, *arguments: Any, **options: Any) -> "Symbol":
            given = [*map(repr, arguments), *(f"{name}={value!r}" for name, value in options.items())]
            return assign(f"{self!r}({', '.join(given)})")

        def __getitem__(self, index: Any) -> "Symbol":
            return assign(f"{self!r}[{index!r}]")

        def __neg__(self) -> "Symbol":
            return assign(f"-{self!r}")

        def __iter__(self) -> Iterator["Symbol"]:
            parts = [Symbol(f"_{len(lines)}_{n}") for n in range(next(counts))]
            lines.append(f"{parts} = {self!r}")
            return iter(parts)

    def assign(expression: str) -> Symbol:
        lines.append(f"_{len(lines)} = {expression}")
        return Symbol(f"_{len(lines) - 1}")

    def operation(template: str) -> Callable[..., Symbol]:
        return lambda *operands: assign(template.format(*operands))

    for name, sign in _OPERATORS.items():
        setattr(Symbol, f"__{name}__", operation(f"({{0!r}}) {sign} ({{1!r}})"))
        setattr(Symbol, f"__r{name}__", operation(f"({{1!r}}) {sign} ({{0!r}})"))
    scope = {name: Symbol(name) for name in original.co_names} | {"__builtins__": builtins}
    try:
        result = code.copy_of(function, scope=scope)(*map(Symbol, names))
    except TypeError:  # an operation that symbols lack
        return None
    return "\n ".join([f"def {function.__name__}({', '.join(names)}):", *lines, f"return {result!r}"])
