"""The shapes that a user gives for a model's inputs, in ATC's notation."""

import itertools
import re
from collections.abc import Mapping, Sequence

from tbe_ops.core.errors import ArgumentError

Shapes = dict[str, list[str]]  # a size is a number, -1, or a range such as 1~8
DeclaredShapes = Mapping[str, Sequence[int] | None]  # the model's own: -1 for an open size, None for an unknown rank
InputShapes = Mapping[str, Sequence[int]]  # of one run, with -1 for a size that stays open

_SIZE = re.compile(r"-1|[0-9]+(~[0-9]+)?")
_MOST_CHOICES = 100


def parse_shapes(given: str | Sequence[str] | Mapping[str, Sequence[int | str]]) -> Shapes:
    """From `ids:1,128;mask:1,128`, in one piece or several, or from sizes by name. A name may hold colons."""
    if isinstance(given, Mapping):
        pairs = [(name, _sizes_as_text(sizes)) for name, sizes in given.items()]
    else:
        texts = [given] if isinstance(given, str) else given
        if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
            raise ArgumentError(f"input_shape is {given!r}; give sizes by name, such as {{'ids': (1, 128)}}")
        pairs = [item.rpartition(":")[::2] for item in _items(";".join(texts), ";")]
    shapes: Shapes = {}
    for name, sizes in pairs:
        item, name = f"{name}:{sizes}".removeprefix(":"), str(name).strip()
        if not name or not all(map(_SIZE.fullmatch, _items(sizes, ","))):
            raise ArgumentError(
                f"--input-shape is {item!r}; write NAME:SIZES, such as ids:1,128, ids:-1,128 or ids:1~8,128"
            )
        if name in shapes:
            raise ArgumentError(f"--input-shape gives {name!r} twice")
        if any(int(low) > int(high) for low, high in re.findall("([0-9]+)~([0-9]+)", sizes)):
            raise ArgumentError(f"--input-shape is {item!r}; write a range with its smaller size first")
        shapes[name] = _items(sizes, ",")
    return shapes


def format_shapes(shapes: Shapes) -> str:
    return ";".join(f"{name}:{','.join(shape)}" for name, shape in shapes.items())


def complete_shapes(inputs: DeclaredShapes, given: Shapes) -> Shapes:
    """For every input whose rank the model or `given` tells. Sizes that neither fixes stay open."""
    if unknown := [name for name in given if name not in inputs]:
        raise ArgumentError(f"--input-shape names {unknown[0]!r}; the model's inputs are {', '.join(inputs)}")
    shapes = {}
    for name, declared in inputs.items():
        if name in given:
            _check_against_model(name, given[name], declared)
            shapes[name] = given[name]
        elif declared is not None:
            shapes[name] = list(map(str, declared))
    return shapes


def parse_choices(dynamic_dims: str, shapes: Shapes) -> list[list[str]]:
    """The distinct choices, each with a value for every -1 in `shapes`."""
    sizes = [size for shape in shapes.values() for size in shape]
    if any("~" in size for size in sizes):
        raise ArgumentError("--dynamic-dims does not go with a range in --input-shape; write -1 there")
    if not (open_sizes := sizes.count("-1")):
        raise ArgumentError("--dynamic-dims is given, but no input has an open size (-1)")
    choices = [_items(choice, ",") for choice in _items(dynamic_dims, ";")]
    for choice in choices:
        if len(choice) != open_sizes or not all(re.fullmatch("[1-9][0-9]*", size) for size in choice):
            where = ", ".join(f"{name}:{','.join(shape)}" for name, shape in shapes.items() if "-1" in shape)
            raise ArgumentError(
                f"--dynamic-dims has the choice {','.join(choice)!r}; "
                f"it needs {open_sizes} positive sizes, one for each -1 in {where}"
            )
    distinct = list(dict.fromkeys(map(tuple, choices)))
    if not 2 <= len(distinct) <= _MOST_CHOICES:
        raise ArgumentError(
            f"--dynamic-dims needs 2 to {_MOST_CHOICES} different choices, such as '1,128;8,512', and has "
            f"{len(distinct)}; for one shape use --input-shape"
        )
    return list(map(list, distinct))


def compiled_shapes(shapes: Shapes, dynamic_dims: str | None) -> list[InputShapes]:
    """Each set of input shapes that ATC compiles for. It takes a range as an open size."""
    found: list[InputShapes] = []
    for choice in [["-1"]] if dynamic_dims is None else parse_choices(dynamic_dims, shapes):
        values = itertools.cycle(choice)
        found.append(
            {name: [int(size if size.isdigit() else next(values)) for size in shape] for name, shape in shapes.items()}
        )
    return found


def expected_shapes(shapes: Shapes, dynamic_dims: str | None) -> list[InputShapes]:
    """The sets of input shapes that stand for what the model will be fed: each choice, or both ends of the ranges."""
    if dynamic_dims is not None:
        return compiled_shapes(shapes, dynamic_dims)
    low, high = (
        {name: [int(size.split("~")[end]) for size in shape] for name, shape in shapes.items()} for end in (0, -1)
    )
    return [low] if low == high else [low, high]


def _sizes_as_text(sizes: object) -> str:
    return ",".join(map(str, sizes)) if isinstance(sizes, list | tuple) else str(sizes)


def _check_against_model(name: str, given: list[str], declared: Sequence[int] | None) -> None:
    if declared is None:
        return
    if len(given) != len(declared) or any(a != -1 and str(a) != b for a, b in zip(declared, given, strict=True)):
        raise ArgumentError(f"--input-shape gives {name!r} as {','.join(given)}, but the model has {list(declared)}")


def _items(text: str, separator: str) -> list[str]:
    return [item.strip() for item in text.split(separator) if item.strip()]
