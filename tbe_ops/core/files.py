"""Writing files so that a reader sees the old content or the new, never a part."""

import ctypes
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tbe_ops.core.errors import ArgumentError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def writable(path: Path) -> Path:
    """The file that a user's output path names, or ArgumentError. A link is followed, so that it stays a link."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # renaming over /dev/null would destroy it
            raise ArgumentError(f"cannot write {path}: it is not a regular file")
        if not os.access(path, os.W_OK):
            raise ArgumentError(f"cannot write {path}: it is read-only")
    except FileNotFoundError:
        pass
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None
    target = path.resolve() if path.is_symlink() else path
    if not target.parent.is_dir():
        raise ArgumentError(f"cannot write {path}: there is no folder {target.parent}")
    if not os.access(target.parent, os.W_OK):
        raise ArgumentError(f"cannot write {path}: the folder {target.parent.absolute()} is read-only")
    return target


def check_outputs(paths: Sequence[Path]) -> None:
    """Each is writable, and no two are one file."""
    resolved = [writable(path).resolve() for path in paths]
    for path, target in zip(paths, resolved, strict=True):
        if resolved.count(target) > 1:
            raise ArgumentError(f"cannot write two outputs to {path}")


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `target` only if the block succeeds."""
    draft = target.with_name(f".{os.urandom(6).hex()}{target.suffix}")
    try:
        yield draft
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def exchange(a: Path, b: Path) -> None:
    """Swap two paths, of which either may be absent. Where the file system can, in one step."""
    present = [path for path in (a, b) if os.path.lexists(path)]
    if len(present) < 2:
        for path in present:
            path.rename(b if path == a else a)
        return
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)  # glibc 2.28
    if renameat2 and renameat2(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE) == 0:
        return
    aside = b.rename(a.with_name("aside"))
    try:
        a.rename(b)
    except BaseException:
        aside.rename(b)
        raise
    aside.rename(a)
