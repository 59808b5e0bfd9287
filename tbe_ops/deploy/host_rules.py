"""What host code must know of an operator beyond CANN's schema, read from op_info/host.json.

An operator needs no entry if its outputs are like its first input and CANN tiles it. An entry may have:

- `"tiling": true`: the kernel takes a flowtable, which the package's host tiling fills.
- `"shapes"`: forms, each `{"of": tensor, "is": sizes}` or `{"of": tensor, "like": input}`. An input must fit one of its
  forms, and an output takes its first. A size is a name, `1`, `>=` before either, or a leading `...`. A form counts
  only `"if"` a string or bool attribute has a value (`layout=BSND`), or an optional input is `given` or `absent`.
- `"dtype_attributes"`: for an output, the attribute that names its dtype, where "same" means the first input's.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.op_info_rules import split
from tbe_ops.core.op_schema import HOST_FILE, OpSchema, load_schemas, read_json

_SIZE = r"(>=)?(1|[A-Za-z]\w*)"
_SIZES = rf"(\.\.\.|{_SIZE})(, {_SIZE})*"


@dataclass(frozen=True)
class Form:
    tensor: str
    like: str
    sizes: list[str]
    fact: str  # the form counts if this is empty or has `value`
    value: str


@dataclass(frozen=True)
class HostRule:
    schema: OpSchema
    has_tiling: bool
    forms: list[Form]
    dtype_attributes: Mapping[str, str]


@cache
def load_rules() -> list[HostRule]:
    """One for every operator."""
    entries, schemas = read_json(HOST_FILE), load_schemas().values()
    if unknown := set(entries) - {schema.op_type for schema in schemas}:
        raise ArgumentError(f"{HOST_FILE}: there is no operator {min(unknown)!r}")
    return [parse_rule(schema, entries.get(schema.op_type, {})) for schema in schemas]


def parse_rule(schema: OpSchema, entry: Mapping[str, Any]) -> HostRule:
    def require(condition: object, fault: str) -> None:
        if not condition:
            raise ArgumentError(f"{HOST_FILE}: {schema.op_type}: {fault}")

    inputs, outputs = ([tensor.name for tensor in tensors] for tensors in (schema.inputs, schema.outputs))
    strings = {attribute.name: attribute.choices or () for attribute in schema.attributes if attribute.type == "str"}
    facts = strings | {attribute.name: ("false", "true") for attribute in schema.attributes if attribute.type == "bool"}
    facts |= {tensor.name: ("given", "absent") for tensor in schema.inputs if tensor.optional}

    require(set(entry) <= {"tiling", "shapes", "dtype_attributes"}, f"unknown key among {list(entry)}")
    forms = []
    for keys in entry.get("shapes", ()):
        require(set(keys) - {"if"} in ({"of", "is"}, {"of", "like"}), f"{keys} needs 'of', and 'is' or 'like'")
        require(keys["of"] in inputs + outputs, f"{keys} is of no tensor")
        require("like" not in keys or keys["like"] in inputs, f"{keys} is like no input")
        require("is" not in keys or re.fullmatch(_SIZES, keys["is"]), f"{keys} has sizes that cannot be read")
        fact, _, value = keys.get("if", "").partition("=")
        require("if" not in keys or value in facts.get(fact, ()), f"{keys} has a condition that never holds")
        forms.append(Form(keys["of"], keys.get("like", ""), split(keys.get("is", "")), fact, value))
    forms += [Form(name, inputs[0], [], "", "") for name in outputs if all(form.tensor != name for form in forms)]

    dtype_attributes = entry.get("dtype_attributes", {})
    for name, attribute in dtype_attributes.items():
        require(name in outputs and attribute in strings, f"{name!r} and {attribute!r} are no output and string")
    return HostRule(schema, entry.get("tiling", False), forms, dtype_attributes)
