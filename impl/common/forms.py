"""The language in which a declaration gives its tensors' shapes. An input must fit one of its forms.

    sizes("..., K")           `...` is any number of axes, the same ones in every tensor. A name is one size.
    sizes("B, 2 * D + 1")     + - * and exact /, over numbers, integer attributes and the names of earlier sizes
    sizes("1|B, >=S")         either of two sizes; at least a size
    sizes("N, K", flag=True)  counts only if a string or bool attribute has this value, if an optional input is
                              "given" or "absent", or if `on_chip` is so
    like("x")                 the shape of an earlier input
    picked("axes")            the sizes on the axes that an attribute names; with `keepdims`, 1 on the others
    reduced("axes")           the sizes on the other axes; with `keepdims`, 1 on those that it names

shapes.py applies the forms in Python, and the vendor package's shapes.h does in C++.
"""

from __future__ import annotations

import ast
from typing import NamedTuple

ANY_AXES = "..."
KEEP, ONE, DROP = "keep", "one", "drop"

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}


class Term(NamedTuple):
    """What one axis may be."""

    text: str
    choices: tuple[tuple[str, ...], ...] = ()  # expressions in postfix order: ("2", "D", "*")
    is_minimum: bool = False

    @property
    def names(self) -> list[str]:
        return [token for choice in self.choices for token in choice if token.isidentifier()]


class Form(NamedTuple):
    terms: tuple[Term, ...] = ()
    source: str = ""  # an input to copy the shape from, or an attribute that names axes of one
    named_axes: str = KEEP
    other_axes: str = KEEP
    conditions: tuple[tuple[str, object], ...] = ()


def sizes(text: str, **conditions: object) -> Form:
    terms = tuple(_term(part.strip()) for part in text.split(",")) if text.strip() else ()
    if [term.text for term in terms].count(ANY_AXES) > 1:
        raise ValueError(f"the shape {text!r} has {ANY_AXES} more than once")
    return Form(terms, conditions=tuple(conditions.items()))


def like(tensor: str, **conditions: object) -> Form:
    return Form((), tensor, KEEP, KEEP, tuple(conditions.items()))


def picked(attribute: str, keepdims: bool = False, **conditions: object) -> Form:
    return Form((), attribute, KEEP, ONE if keepdims else DROP, tuple(conditions.items()))


def reduced(attribute: str, keepdims: bool = False, **conditions: object) -> Form:
    return Form((), attribute, ONE if keepdims else DROP, KEEP, tuple(conditions.items()))


def _term(text: str) -> Term:
    if text == ANY_AXES:
        return Term(text)
    is_minimum = text.startswith(">=")
    try:
        trees = [ast.parse(choice.strip(), mode="eval").body for choice in text[2 * is_minimum :].split("|")]
        return Term(text, tuple(map(_postfix, trees)), is_minimum)
    except SyntaxError:
        raise ValueError(f"the size {text!r} is not made of names, whole numbers and + - * /") from None


def _postfix(tree: ast.expr) -> tuple[str, ...]:
    if isinstance(tree, ast.Name):
        return (tree.id,)
    if isinstance(tree, ast.Constant) and type(tree.value) is int:
        return (str(tree.value),)
    if isinstance(tree, ast.BinOp) and type(tree.op) in _OPERATORS:
        return (*_postfix(tree.left), *_postfix(tree.right), _OPERATORS[type(tree.op)])
    raise SyntaxError
