"""One call of an operator, worked out from its tensors' layouts and its options before any data is touched."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.formats import BLOCKED_FORMATS, Shape, is_transposed, storage_shape
from tbe_ops.core.kernel_spec import TensorSpec
from tbe_ops.core.op_schema import AttributeSchema, OpSchema

Arrays = tuple[Any, ...]  # dense NumPy arrays, or None for an absent input

_FLOAT32_MAX = np.finfo("float32").max.item()


@dataclass(frozen=True)
class Layout:
    """All there is to know about a tensor but its values."""

    dtype: str
    shape: Shape  # logical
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
    attributes: Mapping[str, object]  # by op_info's names
    rows: int
    view: KernelView
    # The logical axes of each input that a binary leaves open. The outputs follow the first input.
    open_axes: tuple[Sequence[int], ...]
    # What must hold between open axes for this binding to serve other sizes of them.
    conditions: Sequence[Condition] = ()
    # Another way to describe the inputs to CANN, if it refuses them as they are. `prepare` suits both.
    alternative_inputs: tuple[Layout | None, ...] | None = None
    prepare: Callable[[Arrays], Arrays] | None = None  # checks values, or lays small inputs out as the kernel needs
    finish: Callable[[Arrays], None] | None = None  # completes the results in place


def check_dtypes(schema: OpSchema, inputs: Sequence[Layout | None], output_dtype: str | None = None) -> None:
    """Refuse what op_info does not list, naming the first tensor that no combination fits."""
    given = [(tensor, layout.dtype) for tensor, layout in zip(schema.inputs, inputs, strict=True) if layout]
    if output_dtype:
        given.append((schema.outputs[0], output_dtype))
    combinations = list(range(len(schema.inputs[0].dtypes)))
    for tensor, dtype in given:
        fitting = list(dict.fromkeys(tensor.dtypes[index] for index in combinations))
        if dtype not in fitting:
            first, first_dtype = given[0]
            context = "" if tensor is first else f"with {first.name} in {first_dtype} "
            allowed = " or ".join(fitting)
            if tensor in schema.outputs:
                raise ArgumentError(f"out_dtype is {dtype}; {context}it must be {allowed}")
            example = "float32" if "float32" in fitting else fitting[0]
            raise ArgumentError(
                f"{tensor.name} has dtype {dtype}; {context}it must be {allowed} "
                f'(convert it with {tensor.name}.astype("{example}"))'
            )
        combinations = [index for index in combinations if tensor.dtypes[index] == dtype]


def check_plain(**layouts: Layout | None) -> None:
    for name, layout in layouts.items():
        if layout and not layout.is_plain:
            raise ArgumentError(f"{name} is in {layout.format}; it must be a plain array (see to_nd)")


def choice(schema: OpSchema, name: str, value: object) -> Any:
    """`value`, if op_info lists it for the attribute."""
    (choices,) = (attribute.choices or () for attribute in schema.attributes if attribute.name == name)
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} is {value!r}; it must be {' or '.join(map(repr, choices))}")
    return value


def integer(name: str, value: object, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentError(f"{name} is {value!r}; it must be an integer")
    if least is not None and int(value) < least:
        raise ArgumentError(f"{name} is {value}; it must be at least {least}")
    return int(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentError(f"{name} is {value!r}; it must be True or False")
    return bool(value)


def finite(name: str, value: object) -> float:
    """A number from 0 up to the largest float32."""
    number: Any = value.item() if isinstance(value, np.generic) else value
    if isinstance(number, bool) or not isinstance(number, int | float) or not 0 <= number <= _FLOAT32_MAX:
        raise ArgumentError(f"{name} is {value!r}; it must be a finite number that is not negative")
    return float(number)


def attribute_value(schema: OpSchema, attribute: AttributeSchema, option: Any) -> Any:
    """A keyword argument, checked, as a graph node's attribute: axes, a choice, a flag or a float."""
    if attribute.type == "listInt":
        return tuple(integer("axis", axis) for axis in (option if isinstance(option, tuple | list) else [option]))
    if attribute.type == "str":
        return choice(schema, attribute.name, option)
    return flag(attribute.name, option) if attribute.type == "bool" else finite(attribute.name, option)
