"""What an op info file must satisfy: CANN's own checks, and those it leaves out."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

from tbe_ops.core.locations import PACKAGE

Entry = Mapping[str, Mapping[str, str]]  # group -> key -> value

# CANN's spelling -> NumPy's.
DTYPES = {"float": "float32"} | {
    name: name
    for name in ("float16", "bfloat16", "float32", "bool", "int8", "int16", "int32", "int64", "uint8", "uint32")
}
FORMATS = ("ND", "NCHW", "NHWC", "NC1HWC0", "FRACTAL_NZ")
COLUMNS = ("dtype", "format", "unknownshape_format")  # parallel lists: position k is one combination

_FLAGS = (
    "dynamicShapeSupport",
    "dynamicRankSupport",
    "dynamicCompileStatic",
    "dynamicFormat",
    "needCheckSupport",
    "precision_reduce",
    "heavyOp",
    "enableVectorCore",
)
# A pattern for the group's name -> its required keys and its optional keys.
_GROUPS = {
    r"(in|out)put(0|[1-9]\d*)": (
        ("name", "paramType", *COLUMNS),
        ("shape", "reshapeType", "needCompile", "valueDepend"),
    ),
    r"attr_\w+": (("type", "value", "paramType"), ("defaultValue",)),
    "attr": (("list",), ()),
    "op": (("pattern",), ()),
    "opFile|opInterface|slicePattern|prebuildPattern|coreType|rangeLimit": (("value",), ()),
    "|".join(_FLAGS): (("flag",), ()),
}


def _parse_bool(text: str) -> bool:
    return bool(("false", "true").index(text))


def _parse_list(parse_item: Callable[[str], Any]) -> Callable[[str], tuple[Any, ...]]:
    return lambda text: tuple(map(parse_item, split(text.removeprefix("[").removesuffix("]"))))


# Attribute type -> a function from its text to its value, which raises ValueError.
ATTRIBUTE_PARSERS: dict[str, Callable[[str], Any]] = {
    "int": int,
    "float": float,
    "bool": _parse_bool,
    "str": str,
    "listInt": _parse_list(int),
    "listFloat": _parse_list(float),
    "listBool": _parse_list(_parse_bool),
}


def split(text: str) -> list[str]:
    """The items of a comma-separated list."""
    return [item.strip() for item in text.split(",")] if text else []


def tensor_groups(entry: Entry, kind: str) -> list[str]:
    """The names of the "input" or "output" groups, in order."""
    groups = (group for group in entry if re.fullmatch(rf"{kind}\d+", group))
    return sorted(groups, key=lambda group: int(group.removeprefix(kind)))


def attribute_names(entry: Entry) -> list[str]:
    """The attributes, in the order in which CANN passes them."""
    return split(entry["attr"]["list"]) if "attr" in entry else []


def find_faults(document: object, stem: str) -> list[str]:
    """Everything that is wrong with the parsed contents of `op_info/<stem>.json`."""
    if not isinstance(document, dict) or len(document) != 1:
        return ["the file must hold one object with exactly one operator type"]
    ((op_type, entry),) = document.items()
    if not isinstance(entry, dict):
        return [f"{op_type} must be an object of groups"]
    # The later checks read keys freely, so they need a sound structure.
    return list(_structure_faults(entry)) or [
        *_naming_faults(op_type, entry, stem),
        *_tensor_faults(entry),
        *_attribute_faults(entry),
    ]


@cache
def _builtin_op_types() -> frozenset[str]:
    return frozenset(json.loads((PACKAGE / "builtin_op_types.json").read_bytes())["op_types"])


def _structure_faults(entry: Mapping[str, Any]) -> Iterator[str]:
    yield from (f"{group} is missing" for group in ("opFile", "opInterface", "output0") if group not in entry)
    for group, keys in entry.items():
        rule = next((rule for pattern, rule in _GROUPS.items() if re.fullmatch(pattern, group)), None)
        if rule is None:
            yield f"unknown group {group!r}, which CANN would ignore"
        elif not isinstance(keys, dict) or not all(isinstance(value, str) for value in keys.values()):
            yield f"{group} must be an object whose values are all strings"
        else:
            required, optional = rule
            yield from (f"{group}.{key} is missing" for key in required if key not in keys)
            yield from (f"unknown key {group}.{key}" for key in keys if key not in required + optional)
            if keys.get("flag", "true") not in ("true", "false"):
                yield f"{group}.flag is {keys['flag']!r}; use 'true' or 'false'"
            if keys.get("paramType", "required") not in ("required", "optional"):
                yield f"{group}.paramType is {keys['paramType']!r}; use 'required' or 'optional'"


def _naming_faults(op_type: str, entry: Entry, stem: str) -> Iterator[str]:
    if not re.fullmatch(r"[A-Z][A-Za-z0-9]*", op_type):
        yield f"the operator type {op_type!r} must be CamelCase"
    if op_type in _builtin_op_types():
        yield f"{op_type} is built into CANN, and this operator would replace it in every model"
    for group in ("opFile", "opInterface"):
        if entry[group]["value"] != stem:
            yield f"{group}.value is {entry[group]['value']!r}, not the file's stem {stem!r}"
    tensors = tensor_groups(entry, "input") + tensor_groups(entry, "output")
    names = [entry[group]["name"] for group in tensors] + attribute_names(entry)
    for name in dict.fromkeys(names):
        if not name.isidentifier():
            yield f"the name {name!r} is not an identifier"
        if names.count(name) > 1:
            yield f"the name {name!r} is used more than once"


def _tensor_faults(entry: Entry) -> Iterator[str]:
    combinations = len(split(entry["output0"]["dtype"]))
    if not combinations:
        yield "output0.dtype is empty"
    for kind in ("input", "output"):
        groups = tensor_groups(entry, kind)
        if groups != [f"{kind}{index}" for index in range(len(groups))]:
            yield f"{kind}s must be numbered from 0 without gaps, got {', '.join(groups)}"
        for group in groups:
            for column in COLUMNS:
                items, known = split(entry[group][column]), DTYPES if column == "dtype" else FORMATS
                if len(items) != combinations:
                    yield f"{group}.{column} has {len(items)} items, but output0.dtype has {combinations}"
                for item in sorted(set(items).difference(known)):
                    yield f"{group}.{column} has {item!r}; use one of {', '.join(known)}"


def _attribute_faults(entry: Entry) -> Iterator[str]:
    listed = [f"attr_{name}" for name in attribute_names(entry)]
    yield from (f"{group} is missing, though attr.list names it" for group in listed if group not in entry)
    for group, keys in entry.items():
        if not group.startswith("attr_"):
            continue
        if group not in listed:
            yield f"{group} is not in attr.list, so CANN would not pass it"
        if keys["type"] not in ATTRIBUTE_PARSERS:
            yield f"{group}.type is {keys['type']!r}; use one of {', '.join(ATTRIBUTE_PARSERS)}"
            continue
        choices = [] if keys["value"] == "all" else split(keys["value"])
        defaults = [keys["defaultValue"]] if "defaultValue" in keys else []
        if bool(defaults) != (keys["paramType"] == "optional"):
            yield f"{group} must have a defaultValue exactly when it is optional"
        if choices and not set(defaults) <= set(choices):
            yield f"{group}.defaultValue {defaults[0]!r} is not one of {keys['value']}"
        for text in choices + defaults:
            try:
                ATTRIBUTE_PARSERS[keys["type"]](text)
            except ValueError:
                yield f"{group} has the value {text!r}, which is not of type {keys['type']}"
