"""The file of tuned tiles that `TBE_OPS_TUNING` names. impl/idioms/tuning.py reads it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.files import locked, replacing

VERSION = 1


def read(path: Path) -> dict[str, Any]:
    """An absent or empty file holds no tilings. Any other that is no tuning file is refused, not overwritten."""
    written = path.read_bytes() if path.exists() else b""
    if not written.strip():
        return {"version": VERSION, "tilings": {}}
    try:
        content = json.loads(written)  # from bytes, so a BOM and UTF-16 are understood
    except ValueError as error:
        raise ArgumentError(f"{path} exists and is not a tuning file: {error}") from None
    if not (isinstance(content, dict) and content.get("version") == VERSION and type(content.get("tilings")) is dict):
        raise ArgumentError(f"{path} exists and is not a tuning file of version {VERSION}")
    return content


def merge(path: Path, key: str, tiles: Mapping[str, Any]) -> None:
    """Keep every other entry, also those that another process adds meanwhile."""
    path = path.resolve()
    with locked(path.parent):
        content = read(path)
        content["tilings"][key] = dict(tiles)
        with replacing(path) as draft:
            draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
