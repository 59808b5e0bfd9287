"""The operators' tensors, dtypes, formats and attributes, read from op_info/."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import compress
from pathlib import Path
from typing import Any

from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.locations import OP_INFO
from tbe_ops.core.op_info_rules import (
    ATTRIBUTE_PARSERS,
    COLUMNS,
    DTYPES,
    Entry,
    attribute_names,
    find_faults,
    split,
    tensor_groups,
)

_CHIPS_FILE = OP_INFO / "chips.json"
HOST_FILE = OP_INFO / "host.json"


@dataclass(frozen=True)
class TensorSchema:
    """An input or output. Position k of `dtypes` and `formats`, across all tensors, is one allowed combination."""

    name: str
    optional: bool
    dtypes: tuple[str, ...]
    formats: tuple[str, ...]


@dataclass(frozen=True)
class AttributeSchema:
    """An attribute. `type` is CANN's name for it; a list's default is a tuple, and a required attribute's is None."""

    name: str
    type: str
    default: Any
    choices: tuple[Any, ...] | None


@dataclass(frozen=True)
class OpSchema:
    """One operator type. Tensors and attributes are in the order in which CANN passes them."""

    op_type: str
    stem: str
    inputs: tuple[TensorSchema, ...]
    outputs: tuple[TensorSchema, ...]
    attributes: tuple[AttributeSchema, ...]
    _entry: Entry = field(repr=False, compare=False)

    def for_chip(self, short_soc_name: str) -> "OpSchema | None":
        """The combinations that a chip such as "Ascend910B" runs, or None if it lacks the operator."""
        chips = _load_chips()
        if short_soc_name not in chips:
            raise ArgumentError(f"{short_soc_name!r} is not a chip's short name; use one of {', '.join(chips)}")
        chip = chips[short_soc_name]
        if self.op_type in chip.get("lacks_operators", ()):
            return None
        lacking_by_tensor = chip.get("lacks_tensor_dtypes", {}).get(self.op_type, {})
        usable = []
        for tensor in self.inputs + self.outputs:
            lacking = {*chip.get("lacks_dtypes", ()), *lacking_by_tensor.get(tensor.name, ())}
            usable.append([dtype not in lacking for dtype in tensor.dtypes])
        keep = [all(combination) for combination in zip(*usable, strict=True)]
        if not any(keep):
            return None
        return self._with_combinations(keep, chip.get("core_types", {}).get(self.op_type))

    @property
    def core_types(self) -> list[str]:
        """The kinds of core that a split chip runs it on."""
        return split(self._entry.get("coreType", {}).get("value", "VectorCore"))

    def to_cann(self) -> dict[str, dict[str, str]]:
        """What `aic-<soc>-ops-info.json` holds under this operator's type."""
        return {group: dict(keys) for group, keys in self._entry.items()}

    def _with_combinations(self, keep: Sequence[bool], core_types: str | None) -> "OpSchema":
        entry = self.to_cann()
        if core_types:
            entry["coreType"] = {"value": core_types}
        for group in tensor_groups(entry, "input") + tensor_groups(entry, "output"):
            for column in COLUMNS:
                entry[group][column] = ",".join(compress(split(entry[group][column]), keep))
        return _parse_entry(self.op_type, entry)


@cache
def load_schemas() -> dict[str, OpSchema]:
    """Every operator in op_info/, by file stem."""
    paths = sorted(set(OP_INFO.glob("*.json")) - {_CHIPS_FILE, HOST_FILE})
    return {path.stem: read_schema(path) for path in paths}


def short_soc_names() -> list[str]:
    """The chips that `for_chip` knows."""
    return list(_load_chips())


def read_schema(path: Path) -> OpSchema:
    """Read one op info file, or raise ArgumentError with all of its faults."""
    document = read_json(path)
    if faults := find_faults(document, path.stem):
        raise ArgumentError(f"{path}: {'; '.join(faults)}")
    ((op_type, entry),) = document.items()
    return _parse_entry(op_type, entry)


@cache
def _load_chips() -> dict[str, dict[str, Any]]:
    return read_json(_CHIPS_FILE)


def read_json(path: Path) -> Any:
    """Parse a file of op_info/. Unlike `json.loads`, it refuses a repeated key."""
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"), object_pairs_hook=_without_repeats)
    except (OSError, ValueError) as error:
        raise ArgumentError(f"{path}: cannot read it as JSON: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} is repeated")
        result[key] = value
    return result


def _parse_entry(op_type: str, entry: Entry) -> OpSchema:
    return OpSchema(
        op_type=op_type,
        stem=entry["opFile"]["value"],
        inputs=tuple(_parse_tensor(entry, group) for group in tensor_groups(entry, "input")),
        outputs=tuple(_parse_tensor(entry, group) for group in tensor_groups(entry, "output")),
        attributes=tuple(_parse_attribute(entry, name) for name in attribute_names(entry)),
        _entry=entry,
    )


def _parse_tensor(entry: Entry, group: str) -> TensorSchema:
    keys = entry[group]
    return TensorSchema(
        name=keys["name"],
        optional=keys["paramType"] == "optional",
        dtypes=tuple(DTYPES[dtype] for dtype in split(keys["dtype"])),
        formats=tuple(split(keys["format"])),
    )


def _parse_attribute(entry: Entry, name: str) -> AttributeSchema:
    keys = entry[f"attr_{name}"]
    parse = ATTRIBUTE_PARSERS[keys["type"]]
    return AttributeSchema(
        name=name,
        type=keys["type"],
        default=parse(keys["defaultValue"]) if "defaultValue" in keys else None,
        choices=None if keys["value"] == "all" else tuple(map(parse, split(keys["value"]))),
    )
