"""CANN's op info, from the declarations: what tells CANN an operator's tensors, dtypes, formats and attributes."""

import json
from collections.abc import Sequence

from tbe_ops.core.chips import Chip
from tbe_ops.core.declarations import Attribute, Combination, Declaration, combinations_on, packaged_declarations

Entry = dict[str, dict[str, str]]  # group -> key -> value

_FLAGS = {
    "dynamicShapeSupport": "true",
    "dynamicCompileStatic": "true",
    "needCheckSupport": "true",
    "dynamicRankSupport": "false",
    "precision_reduce": "false",
}


def chip_entries(chip: Chip) -> dict[str, Entry]:
    """What `aic-<family>-ops-info.json` holds."""
    entries = {}
    for declaration in packaged_declarations().values():
        if combinations := combinations_on(declaration, chip):
            entries[declaration.op_type] = entry(declaration, combinations)
            if declaration.uses_cube and chip.cube_vector_split:
                entries[declaration.op_type]["coreType"] = {"value": "AiCore"}
    return entries


def entry(declaration: Declaration, combinations: Sequence[Combination]) -> Entry:
    groups = {"opFile": {"value": declaration.stem}, "opInterface": {"value": declaration.stem}}
    groups |= {name: {"flag": flag} for name, flag in _FLAGS.items()}
    groups |= {name: dict(keys) for name, keys in declaration.op_info.items()}
    for tensor, (group, keys) in zip(declaration.tensors, declaration.tensor_groups(combinations).items(), strict=True):
        need = "optional" if tensor.optional else "required"
        groups[group] = {"name": tensor.name, "paramType": need, "shape": "all", **keys}
    if declaration.attributes:
        groups["attr"] = {"list": ",".join(attribute.name for attribute in declaration.attributes)}
    return groups | {f"attr_{attribute.name}": _attribute_group(attribute) for attribute in declaration.attributes}


def _attribute_group(attribute: Attribute) -> dict[str, str]:
    keys = {"type": attribute.type, "value": ",".join(attribute.choices) or "all"}
    if attribute.is_required:
        return keys | {"paramType": "required"}
    default = attribute.default if attribute.type == "str" else json.dumps(attribute.default, separators=(",", ":"))
    return keys | {"paramType": "optional", "defaultValue": default}
