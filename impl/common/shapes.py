"""Holding the shapes of one call against an operator's declared forms."""

from __future__ import annotations

import operator
from collections import UserDict
from typing import Any, Callable, Mapping, Sequence

from .declaration import Declaration, Operand
from .errors import UnsupportedError, require
from .forms import ANY_AXES, DROP, KEEP, Form, Term

UNKNOWN = -1
AT_LEAST, ONE_OR_EQUAL = "at least", "1 or equal"

_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}


class _Watched(UserDict):
    """Remembers which keys were read."""

    def __init__(self, values: Mapping[str, int]) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> int:
        self.read.add(key)
        return self.data[key]


class Sizes:
    """Every axis of a call gets a symbol, and axes with one symbol are equal. Raises UnsupportedError if none can.

    A symbol is a form's name ("K"), a place in `...` ("...0"), or an axis that stands alone ("cos.0").
    `shapes` has the logical shapes of the inputs that are given, with -1 for a size that is unknown.
    """

    def __init__(
        self,
        declaration: Declaration,
        shapes: Mapping[str, Sequence[int]],
        attributes: Mapping[str, Any],
        on_chip: bool = False,
    ) -> None:
        self.attributes = dict(attributes)  # with axes ascending and counted from the front
        self.values = {each.name: attributes[each.name] for each in declaration.attributes if each.type == "int"}
        self._axes: dict[str, tuple[int, ...]] = {}  # by the attribute that names them
        self.symbols: dict[str, list[str]] = {}  # by tensor
        self.merged_symbols: dict[str, list[str]] = {}  # the same, with `...` as one symbol
        self.any_axes: list[str] | None = None  # the symbols of `...`
        self.bounds: list[tuple[str, str, str]] = []  # symbol, AT_LEAST or ONE_OR_EQUAL, symbol
        self.constants: set[str] = set(self.values)  # in arithmetic, or given by it: a kernel is compiled for these
        self._formulas: dict[str, Sequence[str]] = {}  # of the outputs' computed sizes
        self._axes_of = {each.name: each.axes_of for each in declaration.attributes if each.axes_of}
        self._declaration, self._shapes = declaration, shapes

        self._facts = {**attributes, "on_chip": on_chip}
        for tensor in declaration.inputs:
            require(tensor.optional or tensor.name in shapes, f"{tensor.name} is missing")
            self._facts[tensor.name] = "given" if tensor.name in shapes else "absent"
        for each in declaration.attributes:
            if each.axes_of:
                label = each.name if on_chip else each.keyword
                named = (attributes[each.name],) if each.type == "int" else attributes[each.name]
                axes = self._axes[each.name] = sorted_axes(named, each.axes_of, shapes[each.axes_of], label)
                self.attributes[each.name] = axes[0] if each.type == "int" else axes
        for tensor in declaration.inputs:
            if tensor.name in shapes:
                self._fit(tensor)
        self._checked = _Watched(self.values)
        if declaration.check:
            declaration.check(self._checked, self.attributes)
        for output in declaration.outputs:
            self._record(output, self._forms(output)[0], self._output_symbols(output))

    def shape(self, tensor: str) -> tuple[int, ...]:
        """Of an output, or of an input with the sizes filled in that other inputs tell."""
        return tuple(self.values[symbol] for symbol in self.symbols[tensor])

    @property
    def fixed_on_chip(self) -> set[str]:
        """The symbols whose sizes a chip's kernel is compiled for."""
        fixed = {*self.constants, *self._checked.read}  # `check` is not asked again at a launch
        for name in self._declaration.known_on_chip:
            if name in self._axes_of:
                fixed.update(self.symbols[self._axes_of[name]][axis] for axis in self._axes[name])
            else:
                fixed.add(name)
        return fixed

    def origin(self, symbol: str) -> tuple[int, int] | None:
        """The first input, and its axis, with this symbol."""
        for place, tensor in enumerate(self._declaration.inputs):
            if symbol in self.symbols.get(tensor.name, ()):
                return place, self.symbols[tensor.name].index(symbol)
        return None

    def symbolic_shape(self, output: str, shapes: Sequence[Any]) -> list[Any]:
        """In terms of `shapes`, one for each input, whose sizes may be a framework's symbolic integers."""

        def size(symbol: str) -> Any:
            origin = self.origin(symbol)
            if origin:
                return shapes[origin[0]][origin[1]]
            return _evaluate(self._formulas[symbol], size) if symbol in self._formulas else self.values[symbol]

        return [size(symbol) for symbol in self.symbols[output]]

    def _forms(self, tensor: Operand) -> list[Form]:
        forms = [form for form in tensor.forms if all(self._facts[fact] == value for fact, value in form.conditions)]
        require(forms, f"no shape of {tensor.name} suits these attributes")
        return forms

    def _fit(self, tensor: Operand) -> None:
        shape = self._shapes[tensor.name]
        before = self.values, self.any_axes, self.bounds, self.constants
        for form in self._forms(tensor):
            self.values, self.bounds, self.constants = dict(self.values), [*self.bounds], {*self.constants}
            terms = self._terms(form, len(shape))
            if len(terms) == len(shape):
                symbols = [self._symbol(*axis, f"{tensor.name}.{at}") for at, axis in enumerate(zip(terms, shape))]
                if all(symbols):
                    self._record(tensor, form, symbols)
                    return
            self.values, self.any_axes, self.bounds, self.constants = before
        fitting = ", or ".join(dict.fromkeys(self._describe(form) for form in self._forms(tensor)))
        reasons = "".join(
            f" with {fact} {value}" if value in ("given", "absent") else f" with {fact}={value!r}"
            for fact, value in dict(pair for form in self._forms(tensor) for pair in form.conditions).items()
            if fact != "on_chip"
        )
        first = self._declaration.inputs[0].name
        context = ("" if tensor.name == first else f" for {first} of shape {tuple(self._shapes[first])}") + reasons
        raise UnsupportedError(f"{tensor.name} has shape {tuple(shape)};{context} it must be {fitting}")

    def _record(self, tensor: Operand, form: Form, symbols: list[str]) -> None:
        self.symbols[tensor.name], texts = symbols, [term.text for term in form.terms]
        if ANY_AXES in texts:
            start = texts.index(ANY_AXES)
            symbols = [*symbols[:start], ANY_AXES, *symbols[start + len(self.any_axes or ()) :]]
        self.merged_symbols[tensor.name] = self.merged_symbols.get(form.source, symbols)

    def _terms(self, form: Form, rank: int = 0) -> list[Term]:
        """One for each axis. The first tensor with `...` tells, by its rank, how many axes that stands for."""
        if form.source:
            axes = self._axes.get(form.source, ())
            symbols = self.symbols[self._axes_of.get(form.source, form.source)]
            fates = [form.named_axes if axis in axes else form.other_axes for axis in range(len(symbols))]
            return [_plain(symbol if fate == KEEP else "1") for symbol, fate in zip(symbols, fates) if fate != DROP]
        terms: list[Term] = []
        for term in form.terms:
            if term.text == ANY_AXES and self.any_axes is None:
                self.any_axes = [f"{ANY_AXES}{axis}" for axis in range(rank - len(form.terms) + 1)]
            terms += map(_plain, self.any_axes or ()) if term.text == ANY_AXES else [term]
        return terms

    def _symbol(self, term: Term, size: int, own: str) -> str:
        """The symbol of an axis of this size, or "" if the size does not fit the term."""
        if _is_symbol(term):
            known = self.values.get(term.text, UNKNOWN)
            self.values[term.text] = max(known, size) if UNKNOWN in (known, size) else known
            return term.text if size in (UNKNOWN, self.values[term.text]) else ""
        allowed = [self._value(choice) for choice in term.choices]
        if UNKNOWN not in (size, *allowed) and not (size >= min(allowed) if term.is_minimum else size in allowed):
            return ""
        self.values[own] = allowed[0] if size == UNKNOWN and len(allowed) == 1 and not term.is_minimum else size
        name, text = "".join(term.names[:1]), term.text.replace(" ", "")
        if name and name not in self.constants and text in (f">={name}", f"1|{name}"):
            self.bounds.append((own, AT_LEAST if term.is_minimum else ONE_OR_EQUAL, name))
        elif name or not (term.is_minimum and self._facts["on_chip"]):  # there, host tiling checks a constant minimum
            self.constants.update([own, *term.names])
        return own

    def _output_symbols(self, output: Operand) -> list[str]:
        symbols = []
        for axis, term in enumerate(self._terms(self._forms(output)[0])):
            require(not _is_symbol(term) or term.text in self.values, f"no input gives {output.name}'s {term.text}")
            if term.text in self.attributes:
                self._value(term.choices[0])  # refuses a negative one
            symbol = term.text if _is_symbol(term) else f"{output.name}.{axis}"
            if not _is_symbol(term):
                self.values[symbol], self._formulas[symbol] = self._value(term.choices[0]), term.choices[0]
                self.constants.update([symbol, *term.names])
            symbols.append(symbol)
        return symbols

    def _value(self, formula: Sequence[str]) -> int:
        names = [token for token in formula if token.isidentifier()]
        if any(self.values.get(name, UNKNOWN) == UNKNOWN and name not in self.attributes for name in names):
            return UNKNOWN
        known = ", ".join(f"{name} = {self.values[name]}" for name in dict.fromkeys(names))

        def divide(dividend: int, divisor: int) -> int:
            require(divisor and dividend % divisor == 0, f"with {known}, {dividend} is not divisible by {divisor}")
            return dividend // divisor

        value = _evaluate(formula, self.values.__getitem__, {**_ARITHMETIC, "/": divide})
        require(value >= 0, f"with {known}, a size would be {value}")
        return value

    def _describe(self, form: Form) -> str:
        """Such as "[>=S, width] with S = 128"."""
        if form.source:
            return str(tuple(1 if term.text == "1" else self.values[term.text] for term in self._terms(form)))
        names = dict.fromkeys(name for term in form.terms for name in term.names)
        known = [f"{name} = {self.values[name]}" for name in names if self.values.get(name, UNKNOWN) != UNKNOWN]
        if self.any_axes is not None and any(term.text == ANY_AXES for term in form.terms):
            known.insert(0, f"{ANY_AXES} = {tuple(self.values[symbol] for symbol in self.any_axes)}")
        return f"[{', '.join(term.text for term in form.terms)}]" + (f" with {', '.join(known)}" if known else "")


def sorted_axes(axes: Sequence[int], tensor: str, shape: Sequence[int], label: str = "axes") -> tuple[int, ...]:
    """`axes` counted from the front, in ascending order."""
    rank, given = len(shape), f"{label} is {axes[0] if len(axes) == 1 else tuple(axes)}"
    require(rank, f"{tensor} has shape (); it needs an axis")
    is_in_range = axes and all(-rank <= axis < rank for axis in axes)
    require(is_in_range, f"{given}; {tensor} has shape {tuple(shape)}, so name one or more from {-rank} to {rank - 1}")
    found = tuple(sorted({axis % rank for axis in axes}))
    require(len(found) == len(axes), f"{given}, which names an axis of {tensor} {tuple(shape)} twice")
    return found


def may_equal(first: Sequence[int], second: Sequence[int]) -> bool:
    return len(first) == len(second) and all(a == b or UNKNOWN in (a, b) for a, b in zip(first, second))


def _plain(token: str) -> Term:
    return Term(token, ((token,),))


def _is_symbol(term: Term) -> bool:
    return term.choices == ((term.text,),) and not term.text.isdigit()


def _evaluate(formula: Sequence[str], size: Callable[[str], Any], arithmetic: Mapping[str, Any] = _ARITHMETIC) -> Any:
    stack: list[Any] = []
    for token in formula:
        if token in arithmetic:
            stack[-2:] = [arithmetic[token](*stack[-2:])]
        else:
            stack.append(int(token) if token.isdigit() else size(token))
    return stack[0]
