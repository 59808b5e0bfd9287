"""Shared libraries on disk: built once, checked before every load.

An entry is a library followed by the SHA-256 of its name and content. The loader ignores that tail, so one rename
publishes both, and processes that race to build an entry need no lock.
"""

import functools
import hashlib
import os
import stat
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tbe_ops.core.errors import ArgumentError, ToolchainError
from tbe_ops.core.files import replacing
from tbe_ops.core.interruptions import undisturbed

Loaded = TypeVar("Loaded")

_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    chosen = os.environ.get("TBE_OPS_CACHE", "").strip()
    root = chosen or os.path.join(os.environ.get("XDG_CACHE_HOME", "").strip() or "~/.cache", "tbe-ops")
    try:
        return Path(root).expanduser().absolute() / f"kernels-{os.geteuid()}"
    except (RuntimeError, FileNotFoundError) as error:
        lacking = "home" if isinstance(error, RuntimeError) else "working"
        raise ArgumentError(
            f"the kernel cache {root!r} is in a {lacking} folder that does not exist; "
            "set TBE_OPS_CACHE to an absolute path"
        ) from None


@functools.cache
def source_digest(*folders: Path) -> str:
    """A digest of the code under `folders`, for use in a key."""
    digest = hashlib.sha256()
    for folder in folders:
        for path in sorted(folder.rglob("*")):
            if path.suffix in {".py", ".c", ".cc", ".h", ".j2", ".json"}:
                digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


@undisturbed()
def fetch(label: str, key: object, build: Callable[[Path], None], load: Callable[[Path], Loaded]) -> Loaded:
    """Load the library for `key`, after `build` has written it if the cache has no intact copy."""
    entry = directory() / f"{label}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.so"
    try:
        if _is_intact(entry):
            return load(entry)
        with tempfile.TemporaryDirectory(prefix="tbe-ops-") as scratch:
            library = Path(scratch, entry.name)
            build(library)
            return load(entry if _store(library.read_bytes(), entry) else library)
    except (OSError, ImportError) as error:
        raise ToolchainError(f"cannot build or load {entry}: {error}") from error


def describe() -> dict[str, object]:
    entries = list(directory().glob("[!.]*.so")) if os.path.isdir(directory()) else []
    return {"path": str(directory()), "kernels": len(entries), "bytes": sum(path.stat().st_size for path in entries)}


def obstacle() -> str | None:
    """Why nothing can be stored, found by trying."""
    return _try_writing(directory(), lambda: tempfile.TemporaryFile(dir=directory()).close())


def _seal(entry: Path, library: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + library).digest()


def _is_private(path: Path) -> bool:
    """Whether only this user can have put code there."""
    status = path.stat()
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _is_intact(entry: Path) -> bool:
    try:
        if not (_is_private(entry.parent) and _is_private(entry)):
            return False
        content = entry.read_bytes()
    except OSError:
        return False
    return content[-_DIGEST_BYTES:] == _seal(entry, content[:-_DIGEST_BYTES])


def _store(library: bytes, entry: Path) -> bool:
    def write() -> None:
        with replacing(entry, mode=0o600) as draft:
            draft.write_bytes(library + _seal(entry, library))

    if failure := _try_writing(entry.parent, write):
        warnings.warn(failure, RuntimeWarning, stacklevel=1)
    return not failure


def _try_writing(folder: Path, write: Callable[[], None]) -> str | None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(folder):
            raise PermissionError("other users can write to it")
        write()
    except OSError as error:
        return (
            f"the kernel cache {folder} is unusable ({error.strerror or error}), so kernels are compiled anew "
            "in each process; set TBE_OPS_CACHE to move it"
        )
    return None
