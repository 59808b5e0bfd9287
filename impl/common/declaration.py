"""An operator's declaration: its tensors, their dtypes and shapes, its attributes and its chips.

The op info, the argument checks, shape inference and every framework's function are made from it. It needs no `tbe`.
"""

from __future__ import annotations

import keyword
import math
import numbers
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, Mapping, Sequence

from .errors import UnsupportedDtypeError, require
from .forms import KEEP, Form, like, sizes

FLOATS = ("float16", "bfloat16", "float32")
INDICES = ("int32", "int64")
SAME = "same"  # as the value of a dtype attribute: the first of its output's dtypes

FLOAT32_SMALLEST, FLOAT32_LARGEST = 2.0**-126, (2 - 2.0**-23) * 2.0**127

_ATTRIBUTE_TYPES = {bool: "bool", int: "int", float: "float", str: "str", tuple: "listInt"}
_RESERVED_NAMES = ("out", "backend", "soc", "kernel_name", "on_chip")


class Operand:
    """`dtypes` are names of dtypes, or of earlier inputs, whose dtype it may then have. `forms` are in forms.py.

    A string stands for `sizes(...)`. Without forms, it is shaped like the input that `dtypes` names first, if any.
    """

    optional = False

    def __init__(self, name: str, dtypes: str | Sequence[str], *forms: Form | str) -> None:
        self.name = name
        self.dtypes = (dtypes,) if isinstance(dtypes, str) else tuple(dtypes)
        implied = "..." if self.dtypes[0] in FLOATS + INDICES else like(self.dtypes[0])
        self.forms = tuple(sizes(form) if isinstance(form, str) else form for form in forms or [implied])

    def fitting_dtypes(self, earlier: Mapping[str, str]) -> list[str]:
        return list(dict.fromkeys(earlier.get(dtype, dtype) for dtype in self.dtypes))


class Input(Operand):
    """`keyword` makes it keyword-only in the functions. `on_chip` narrows its dtypes there.

    `neutral` says that an absent tensor acts as one that is full of this value, and shaped like the next input.
    """

    def __init__(
        self,
        name: str,
        dtypes: str | Sequence[str],
        *forms: Form | str,
        optional: bool = False,
        keyword: bool = False,
        on_chip: Sequence[str] = FLOATS + INDICES,
        neutral: float | None = None,
    ) -> None:
        super().__init__(name, dtypes, *forms)
        self.optional, self.keyword, self.on_chip, self.neutral = optional, keyword, on_chip, neutral


class Output(Operand):
    """It has the first of its forms that counts, and the first of its dtypes unless `dtype_attribute` names another."""

    def __init__(self, name: str, dtypes: str | Sequence[str], *forms: Form | str, dtype_attribute: str = "") -> None:
        super().__init__(name, dtypes, *forms)
        self.dtype_attribute = dtype_attribute


@dataclass(frozen=True)
class Attribute:
    """A bool, int, float, string or tuple of ints. That type itself in place of `default` makes it required."""

    name: str
    default: Any
    choices: tuple[str, ...] = ()  # of a string
    least: float | None = None  # of a number
    axes_of: str = ""  # the input whose axis an integer names, or whose axes a tuple does
    alias: str = ""  # its name in the functions, if that differs
    defaults_to_none: bool = False  # in the functions, where the default is only a marker, such as 0 for "all"

    @property
    def is_required(self) -> bool:
        return isinstance(self.default, type)

    @property
    def type(self) -> str:
        """As op info spells it."""
        return _ATTRIBUTE_TYPES[self.default if self.is_required else type(self.default)]

    @property
    def keyword(self) -> str:
        return self.alias or self.name

    def checked(self, value: Any, label: str = "") -> Any:
        """`value` as this attribute's plain Python type."""
        fault = f"{label or self.name} is {value!r}; it must be"
        if self.type == "str":
            require(isinstance(value, str) and value in self.choices, f"{fault} {' or '.join(map(repr, self.choices))}")
            return str(value)
        if self.type == "bool":
            require(isinstance(value, bool), f"{fault} True or False")
            return value
        if self.type == "listInt":
            members = value if isinstance(value, (tuple, list)) else [value]
            require(all(map(_is_integer, members)), f"{fault} an integer, or several")
            return tuple(map(int, members))
        if self.type == "int":
            require(_is_integer(value), f"{fault} an integer")
            number: float = int(value)
            require(-(2**63) <= number < 2**63, f"{fault} an integer of 64 bits")
        else:
            is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            require(is_number and abs(value) <= FLOAT32_LARGEST, f"{fault} a finite number")
            # Kernels take it as a float32, perhaps with subnormals flushed. A tiny epsilon must not become zero.
            number = float(value) if abs(value) >= FLOAT32_SMALLEST else FLOAT32_SMALLEST * ((value > 0) - (value < 0))
        require(self.least is None or number >= self.least or number == self.default, f"{fault} at least {self.least}")
        return number


@dataclass(frozen=True, eq=False)
class Declaration:
    op_type: str  # in CANN and in graphs
    name: str  # of the functions; CANN loads impl/fused_<name>.py
    doc: str
    inputs: Sequence[Input]
    outputs: Sequence[Output]
    attributes: Sequence[Attribute] = ()
    # What the forms cannot say. It gets the named sizes, -1 if unknown, and the attributes, and calls `require`.
    # A chip must know the sizes that it reads.
    check: Callable[[Mapping[str, int], Mapping[str, Any]], None] | None = None
    # The named sizes that a kernel is compiled for; it serves every value of the others. On a chip, also the axes that
    # an attribute of this name lists. On the CPU, also a float attribute that the compute needs as a Python number.
    known_on_chip: Sequence[str] = ()
    known_on_cpu: Sequence[str] = ()
    formats: Sequence[Mapping[str, str]] = ({},)  # each way of storing the tensors; those left out are in ND
    works_in_place: bool = False  # an output may be an input's memory
    lacking_families: Sequence[str] = ()  # of chips, as CANN's SHORT_SOC_VERSION names them
    uses_cube: bool = False
    has_tiling: bool = False  # the kernel takes a flowtable, which the package's host tiling fills
    # Makes this a chip's form of other operators, by their names, each with the attributes that turn it into that one.
    # It has their tensors and attributes too, and takes their place where sizes are open and the chip supports it.
    # It is packaged, but has no public function.
    form_of: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    variant_of: str = ""  # the operator that this one adds a step to; `fuse` counts and selects it with that one
    op_info: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # further groups of CANN's op info
    backward: str = ""  # the name of the operator that the frameworks' gradient rules call
    is_backward: bool = False  # it serves only those rules, so it has no public function

    def __post_init__(self) -> None:
        faults = list(self._faults())
        if faults:
            raise ValueError(f"the declaration of {self.op_type}: {'; '.join(faults)}")

    @property
    def stem(self) -> str:
        return f"fused_{self.name}"

    @property
    def is_public(self) -> bool:
        return not (self.form_of or self.is_backward)

    @property
    def tensors(self) -> list[Operand]:
        return [*self.inputs, *self.outputs]

    @property
    def may_have_gaps(self) -> bool:
        """Whether an input can be absent before one that is given, with no neutral tensor to take its place."""
        return any(each.optional and each.neutral is None for each in self.inputs[:-1])

    def combinations(self) -> list[dict[str, tuple[str, str]]]:
        """Every allowed (dtype, format) of all tensors together, by tensor name."""
        rows: list[dict[str, str]] = [{}]
        for tensor in self.tensors:
            rows = [{**row, tensor.name: dtype} for row in rows for dtype in tensor.fitting_dtypes(row)]
        return [
            {name: (dtype, formats.get(name, "ND")) for name, dtype in row.items()}
            for formats in self.formats
            for row in rows
        ]

    def tensor_groups(self, combinations: Sequence[Mapping[str, tuple[str, str]]]) -> dict[str, dict[str, str]]:
        """`combinations` as CANN's op info has them: position k of the lists, across all tensors, is one of them."""
        groups = {}
        for kind, tensors in (("input", self.inputs), ("output", self.outputs)):
            for index, tensor in enumerate(tensors):
                dtypes, formats = (",".join(column) for column in zip(*(each[tensor.name] for each in combinations)))
                columns = {"dtype": dtypes, "format": formats, "unknownshape_format": formats}
                groups[f"{kind}{index}"] = {"name": tensor.name, **columns}
        return groups

    def dtypes_of(self, name: str) -> list[str]:
        (tensor,) = (each for each in self.tensors if each.name == name)
        found = ([dtype] if dtype in FLOATS + INDICES else self.dtypes_of(dtype) for dtype in tensor.dtypes)
        return list(dict.fromkeys(dtype for dtypes in found for dtype in dtypes))

    def check_dtypes(self, dtypes: Mapping[str, str]) -> None:
        """`dtypes` has the tensors that are given. The first that does not suit those before it is named."""
        for tensor in self.tensors:
            fitting = tensor.fitting_dtypes(dtypes)
            if tensor.name in dtypes and dtypes[tensor.name] not in fitting:
                context = "".join(f"with {other} in {dtypes[other]} " for other in tensor.dtypes if other in dtypes)
                message = f"{tensor.name} has dtype {dtypes[tensor.name]}; {context}it must be {' or '.join(fitting)}"
                raise UnsupportedDtypeError(message, tensor.name, fitting)

    def output_dtypes(self, dtypes: Mapping[str, str], attributes: Mapping[str, Any]) -> list[str]:
        """From the dtypes of the inputs that are given, which are checked."""
        self.check_dtypes(dtypes)
        found = []
        for output in self.outputs:
            fitting, chosen = output.fitting_dtypes(dtypes), attributes.get(output.dtype_attribute, SAME)
            reason = f"{output.dtype_attribute} is {chosen}; with these inputs it must be {' or '.join(fitting)}"
            require(chosen in (SAME, *fitting), reason)
            found.append(fitting[0] if chosen == SAME else chosen)
        return found

    def _faults(self) -> Iterator[str]:
        names = [each.name for each in self.tensors] + [each.name for each in self.attributes]
        names += [each.alias for each in self.attributes if each.alias]
        for name in dict.fromkeys(names):
            if (
                not name.isidentifier()
                or keyword.iskeyword(name)
                or name in _RESERVED_NAMES + FLOATS + INDICES
                or names.count(name) > 1
            ):
                yield f"the name {name!r} is no identifier, is reserved or is used twice"
        if not (self.inputs and self.outputs):
            yield "it needs an input and an output"
        optional = [each.optional for each in self.inputs]
        if optional != sorted(optional) or any(optional[:1]):
            yield "the required inputs must come first"
        has_default = [not each.is_required for each in self.attributes]
        if has_default != sorted(has_default):
            yield "the required attributes must come first"
        for attribute in self.attributes:
            if (attribute.default if attribute.is_required else type(attribute.default)) not in _ATTRIBUTE_TYPES:
                yield f"{attribute.name} is no bool, int, float, string or tuple"
                return
            if attribute.type == "str" and not attribute.choices:
                yield f"{attribute.name} is a string, so it needs choices"
            if isinstance(attribute.default, float) and not math.isfinite(attribute.default):
                yield f"the default of {attribute.name} is not finite"
            if attribute.axes_of and attribute.type not in ("int", "listInt"):
                yield f"{attribute.name} names axes, so it must be an integer or a tuple"
            if attribute.keyword in ("axis", "axes", "dim", "dims") and not attribute.axes_of:
                yield f"{attribute.name} needs axes_of, or the axes that it numbers would be merged"
        yield from self._tensor_faults()

    def _tensor_faults(self) -> Iterator[str]:
        facts: dict[str, Sequence[object]] = {each.name: each.choices for each in self.attributes}
        facts.update({each.name: (False, True) for each in self.attributes if each.type == "bool"})
        facts.update({each.name: ("given", "absent") for each in self.inputs if each.optional}, on_chip=(False, True))
        integers = [each.name for each in self.attributes if each.type == "int"]
        known = set(integers)
        required: list[str] = []  # so far
        for tensor in self.tensors:
            for dtype in set(tensor.dtypes).difference(FLOATS + INDICES, required):
                yield f"{tensor.name}'s dtype {dtype!r} is neither one of {FLOATS + INDICES} nor an earlier input"
            axes = [each.name for each in self.attributes if each.axes_of in required]
            for form in tensor.forms:
                if form.source and form.source not in (
                    required if form.named_axes == form.other_axes == KEEP else axes
                ):
                    yield f"{tensor.name}'s shape comes from {form.source!r}, which is no earlier input or axes of one"
                for fact, value in form.conditions:
                    if value not in facts.get(fact, ()):
                        yield f"{tensor.name} has a form for {fact}={value!r}, which never holds"
                for term in form.terms:
                    if isinstance(tensor, Input) and (term.text.isidentifier() or not term.choices):
                        known.add(term.text)
                    elif not known.issuperset(term.names if term.choices else [term.text]):
                        yield f"{tensor.name}'s size {term.text!r} needs a size that no earlier input gives"
                    elif isinstance(tensor, Output) and (term.is_minimum or len(term.choices) > 1):
                        yield f"the output {tensor.name} has the size {term.text!r}, which is not one value"
            if (
                isinstance(tensor, Output)
                and tensor.dtype_attribute
                and SAME not in facts.get(tensor.dtype_attribute, ())
            ):
                yield f"{tensor.dtype_attribute!r} must be an attribute with {SAME!r} among its choices"
            if isinstance(tensor, Input) and not tensor.optional:
                required.append(tensor.name)
        known.update(each.name for each in self.attributes if each.axes_of or each.type == "float")
        for name in {*self.known_on_chip, *self.known_on_cpu} - known:
            yield f"{name!r} is to be known, but no input has a size of that name"
        for attribute in self.attributes:
            if attribute.axes_of and attribute.axes_of not in required:
                yield f"{attribute.name} names axes of {attribute.axes_of!r}, which is no required input"


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
