"""`vendors/config.ini`, whose one setting lists the vendors that CANN loads, the first with the highest priority."""

import codecs
import re
from pathlib import Path

from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.files import replacing

_SETTING = re.compile(r"\s*load_priority\s*[=:](?P<names>.*?)(\s(?P<comment>[#;].*))?", re.IGNORECASE)
_NAME = re.compile(r"[\w.+-]+( [\w.+-]+)*")


def read_priority(config: Path) -> list[str]:
    lines, place = _read(config)
    setting = None if place is None else _SETTING.fullmatch(lines[place])
    names = [name.strip().strip("\"'") for name in setting["names"].split(",")] if setting else []
    for name in filter(None, names):
        if not _NAME.fullmatch(name):
            raise ArgumentError(f"{config}: {name!r} is not a vendor's name; write load_priority=first,second")
    return list(dict.fromkeys(filter(None, names)))


def why_unloaded(config: Path, vendor: str) -> str | None:
    """Why CANN would not load the vendor, or None. `read_priority` gives what the writer meant; CANN is stricter."""
    if vendor not in read_priority(config):
        return f"load_priority in {config} omits {vendor}"
    lines = config.read_bytes().split(b"\n")
    # Libraries are found by line 1, whatever its key (plugin_manager.cc). Kernels are found by the first line that
    # has the key and is no comment (configuration.cc). Neither knows quotes, or a comment after the names.
    keyed = next((line for line in lines if b"load_priority" in line and not line.lstrip().startswith(b"#")), b"")
    values = [line.partition(b"=")[2] for line in (lines[0], keyed)]
    if all(b"=" not in value and vendor.encode() in map(bytes.strip, value.split(b",")) for value in values):
        return None
    if _read(config)[1] != 0:
        return f"load_priority is not on line 1 of {config}, the only line by which CANN loads a vendor's libraries"
    return (
        f"CANN cannot read {vendor} in {config}: line 1 must be load_priority=first,second "
        "in UTF-8, with a lower-case key, no quotes and no comment, and end in LF or CRLF"
    )


def encoding_warning(config: Path) -> str | None:
    """To get line 1, CANN 8.1's `tbe` decodes the file's first 8 KiB in the locale's encoding (op_tiling.py)."""
    try:
        config.read_bytes().decode()
    except FileNotFoundError:
        pass
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        return (
            f"line {number} of {config} is not UTF-8. In a UTF-8 locale, CANN 8.1's Python stops at it with "
            "UnicodeDecodeError, even in a comment; save the file as UTF-8"
        )
    return None


def write_priority(config: Path, names: list[str]) -> None:
    """The setting goes on line 1, as CANN's own installer writes it: no BOM, no CR, no spaces. Other lines follow."""
    lines, place = _read(config)
    if place is not None:
        setting = _SETTING.fullmatch(lines.pop(place))
        if setting and setting["comment"]:
            lines.insert(0, setting["comment"])
    if not names and not any(line.strip() for line in lines):
        config.unlink(missing_ok=True)
        return
    # Even with no names: `tbe` fails to import if line 1 has no "=" (op_tiling.py, in CANN 8.1).
    lines.insert(0, f"load_priority={','.join(names)}")
    with replacing(config.resolve(), mode=None if config.exists() else 0o644) as draft:
        draft.write_bytes("".join(f"{line}\n" for line in lines).encode(errors="surrogateescape"))


def _read(config: Path) -> tuple[list[str], int | None]:
    """The lines, and which of them is the setting."""
    try:
        content = config.read_bytes()
    except FileNotFoundError:
        return [], None
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16", errors="replace")
    else:
        text = content.decode("utf-8-sig", errors="surrogateescape")  # a comment in GBK survives
    if "\0" in text:
        raise ArgumentError(f"{config}: it is not a text file; save it as UTF-8")
    lines = text.splitlines()
    for number, line in enumerate(lines, 1):
        if re.match(r"\s*load_priority\b", line, re.IGNORECASE) and not _SETTING.fullmatch(line):
            raise ArgumentError(f"{config}: line {number} has no ASCII '='; write load_priority=first,second")
    places = [index for index, line in enumerate(lines) if _SETTING.fullmatch(line)]
    if len(places) > 1:
        numbers = " and ".join(str(place + 1) for place in places)
        raise ArgumentError(f"{config}: lines {numbers} each set load_priority; keep one of them")
    return lines, places[0] if places else None
