"""One call of an operator, worked out from its tensors' layouts and its options before any data is touched."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from tbe_ops.core.declarations import SAME, Attribute, Declaration, Sizes, forms, refusing, shapes
from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.formats import BLOCKED_FORMATS, Shape
from tbe_ops.core.kernel_spec import TensorSpec
from tbe_ops.core.storage import is_transposed, storage_shape

Arrays = tuple[Any, ...]  # dense NumPy arrays, or None for an absent input


@dataclass(frozen=True)
class Layout:
    """All there is to know about a tensor but its values."""

    dtype: str
    shape: Shape  # logical; `infer` also takes -1 for an unknown size
    format: str = "ND"
    ori_format: str = "ND"

    @property
    def storage_shape(self) -> Shape:
        return storage_shape(self.shape, self.format, self.ori_format)

    @property
    def is_blocked(self) -> bool:
        return self.format in BLOCKED_FORMATS

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_plain(self) -> bool:
        """Whether the storage is the logical array."""
        return not self.is_blocked and not is_transposed(self.format, self.ori_format)

    def is_stored_like(self, other: "Layout") -> bool:
        same_format = (self.format, self.ori_format) == (other.format, other.ori_format)
        return self.shape == other.shape and (same_format or (self.is_plain and other.is_plain))


class Relation(IntEnum):
    EQUALS = 0
    IS_AT_LEAST = 1
    IS_ONE_OR_EQUALS = 2


_RELATIONS = {shapes.AT_LEAST: Relation.IS_AT_LEAST, shapes.ONE_OR_EQUAL: Relation.IS_ONE_OR_EQUALS}

Dim = tuple[int, int]  # an input and one of its axes
Condition = tuple[Dim, Relation, Dim]


@dataclass(frozen=True)
class KernelView:
    """The call as a CPU kernel sees it: axes merged and sizes named, so that one kernel serves many calls."""

    inputs: tuple[TensorSpec | None, ...]
    outputs: tuple[TensorSpec, ...]
    sizes: Mapping[str, int]
    attributes: Mapping[str, object] = field(default_factory=dict)  # those that merging has changed
    # For plain tensors: the dimensions whose product each size is, at least for those sizes that have an open axis.
    factors: Mapping[str, Sequence[Dim]] = field(default_factory=dict)


@dataclass(frozen=True)
class Binding:
    outputs: tuple[Layout, ...]
    attributes: Mapping[str, object]  # by their declared names
    rows: int
    view: KernelView
    # The logical axes of each input that a binary leaves open.
    open_axes: tuple[Sequence[int], ...]
    # What must hold between open axes for this binding to serve other sizes of them.
    conditions: Sequence[Condition] = ()
    # Another way to describe the inputs to CANN, if it refuses them as they are. `prepare` suits both.
    alternative_inputs: tuple[Layout | None, ...] | None = None
    prepare: Callable[[Arrays], Arrays] | None = None  # checks values, or lays small inputs out as the kernel needs
    finish: Callable[[Arrays], None] | None = None  # completes the results in place
    # For each axis of each output, the axis of an input that it equals, if any. By default that of the first input.
    output_dims: Sequence[Sequence[Dim | None]] = ()

    def open_output_dims(self) -> list[list[Dim | None]]:
        """For each axis of each output, the open axis of an input that it follows, or None if it is fixed."""
        followed = self.output_dims or [[(0, axis) for axis in range(len(output.shape))] for output in self.outputs]
        return [[dim if dim and dim[1] in self.open_axes[dim[0]] else None for dim in dims] for dims in followed]


class Inference(NamedTuple):
    outputs: tuple[Layout, ...]
    sizes: Sizes


def infer(declaration: Declaration, inputs: Sequence[Layout | None], attributes: Mapping[str, Any]) -> Inference:
    """Check the inputs, whose sizes may be unknown, and describe the outputs. `attributes` are checked already."""
    given = {each.name: layout for each, layout in zip(declaration.inputs, inputs, strict=True) if layout}
    dtypes = output_dtypes(declaration, [layout.dtype if layout else None for layout in inputs], attributes)
    with refusing():
        sizes = Sizes(declaration, {name: layout.shape for name, layout in given.items()}, attributes)
    outputs = []
    for output, dtype in zip(declaration.outputs, dtypes, strict=True):
        model = given.get(output.forms[0].source, Layout(dtype, ()))  # what is like an input is stored like it
        outputs.append(replace(model, dtype=dtype, shape=sizes.shape(output.name)))
    return Inference(tuple(outputs), sizes)


def output_dtypes(declaration: Declaration, dtypes: Sequence[str | None], attributes: Mapping[str, Any]) -> list[str]:
    """The part of `infer` that needs no shapes."""
    given = {each.name: dtype for each, dtype in zip(declaration.inputs, dtypes, strict=True) if dtype}
    if missing := [each.name for each in declaration.inputs if not each.optional and each.name not in given]:
        raise ArgumentError(f"{missing[0]} is missing")
    with refusing():
        return declaration.output_dtypes(given, attributes)


def bind_declared(declaration: Declaration, inputs: Sequence[Layout | None], attributes: Mapping[str, Any]) -> Binding:
    """All that follows from the declaration. The view is that of plain tensors: a format needs its operator's own."""
    outputs, sizes = infer(declaration, inputs, attributes)
    symbols = [sizes.symbols.get(each.name, []) for each in declaration.inputs]
    fixed = {*sizes.fixed_on_chip, *declaration.known_on_cpu}
    conditions: list[Condition] = [
        ((place, axis), Relation.EQUALS, origin)
        for place, own in enumerate(symbols)
        for axis, symbol in enumerate(own)
        if (origin := sizes.origin(symbol)) and origin != (place, axis)
    ]
    for symbol, relation, other in sizes.bounds:
        if (left := sizes.origin(symbol)) and (right := sizes.origin(other)):
            conditions.append((left, _RELATIONS[relation], right))

    attributes = dict(sizes.attributes)
    dtypes = {each.name: layout.dtype for each, layout in zip(declaration.inputs, inputs, strict=True) if layout}
    for output, layout in zip(declaration.outputs, outputs, strict=True):
        if output.dtype_attribute and layout.dtype == output.fitting_dtypes(dtypes)[0]:
            attributes[output.dtype_attribute] = SAME  # one kernel for both spellings
    return Binding(
        outputs=outputs,
        attributes=attributes,
        rows=math.prod(sizes.shape(declaration.inputs[0].name)[:-1]),
        view=_plain_view(declaration, [*inputs, *outputs], sizes),
        open_axes=tuple([axis for axis, symbol in enumerate(own) if symbol not in fixed] for own in symbols),
        conditions=conditions,
        output_dims=[list(map(sizes.origin, sizes.symbols[output.name])) for output in declaration.outputs],
    )


def _plain_view(declaration: Declaration, layouts: Sequence[Layout | None], sizes: Sizes) -> KernelView:
    """`...` becomes one axis, unless an attribute numbers the axes. So does a shape of no axes."""
    merges = sizes.any_axes is not None and not any(each.axes_of for each in declaration.attributes)
    constants = {*sizes.constants, *declaration.known_on_cpu}
    members = {symbol: [symbol] for symbol in sizes.values if symbol not in constants}
    members[forms.ANY_AXES] = sizes.any_axes or []

    specs = []
    for tensor, layout in zip(declaration.tensors, layouts, strict=True):
        names = sizes.merged_symbols.get(tensor.name, []) if merges else sizes.symbols.get(tensor.name, [])
        shape = tuple(sizes.values[name] if name in constants else name for name in names)
        specs.append(TensorSpec(layout.dtype, shape or (1,)) if layout else None)
    return KernelView(
        inputs=tuple(specs[: len(declaration.inputs)]),
        outputs=tuple(filter(None, specs[len(declaration.inputs) :])),
        sizes={name: math.prod(sizes.values[symbol] for symbol in own) for name, own in members.items()},
        factors={name: list(filter(None, map(sizes.origin, own))) for name, own in members.items()},
    )


def check_dtypes(declaration: Declaration, inputs: Sequence[Layout | None], output_dtype: str | None = None) -> None:
    """Name the first tensor whose dtype the declaration does not allow."""
    dtypes = [*(layout.dtype if layout else None for layout in inputs), output_dtype]
    with refusing():
        declaration.check_dtypes(
            {t.name: dtype for t, dtype in zip(declaration.tensors, dtypes, strict=False) if dtype}
        )


def check_plain(**layouts: Layout | None) -> None:
    for name, layout in layouts.items():
        if layout and not layout.is_plain:
            raise ArgumentError(f"{name} is in {layout.format}; it must be a plain array (see to_nd)")


def finite(name: str, value: object) -> float:
    """A number from 0 up to the largest float32."""
    return checked(Attribute(name, float, least=0), value)


def checked(attribute: Attribute, value: object) -> Any:
    """An argument of a function or a layer that is no operator's attribute, held to the same rules."""
    with refusing():
        return attribute.checked(value.item() if isinstance(value, np.generic) else value)
