"""Writing files so that a reader sees the old content or the new, never a part."""

import ctypes
import fcntl
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from tbe_ops.core.errors import ArgumentError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class WriteError(OSError):
    def __str__(self) -> str:
        return f"cannot write {self.filename}: {self.strerror}"


def file_path(text: str | os.PathLike[str]) -> Path:
    """A user's name for a file to write. `Path` alone would drop the slash of "new/", and so make a file "new"."""
    if os.path.basename(text) in ("", ".", ".."):
        raise ArgumentError(f"cannot write {os.fspath(text)!r}: it names a folder, not a regular file")
    return Path(text)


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
def writing(target: Path, draft: Path) -> Iterator[None]:
    """A failure to write `draft`, or anything in it, is reported under the name that the user knows."""
    try:
        yield
    except OSError as error:
        paths = [Path(os.fsdecode(name)) for name in (error.filename, error.filename2) if isinstance(name, str | Path)]
        if paths and not any(path.is_relative_to(draft) for path in paths):
            raise
        raise WriteError(error.errno, error.strerror or str(error), str(target)) from error


@contextmanager
def replacing(target: Path, *, mode: int | None = None) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `target` only if the block succeeds.

    The file gets `mode`, or else the permissions of the one that it replaces.
    """
    draft = target.with_name(f".{os.urandom(6).hex()}{target.suffix}")
    with writing(target, draft):
        try:
            draft.touch(0o600 if mode is not None or target.exists() else 0o666, exist_ok=False)
            yield draft
            with draft.open("rb") as written:
                if mode is None:
                    keep_permissions(target, draft)
                else:
                    draft.chmod(mode)
                os.fsync(written.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def keep_permissions(old: Path, new: Path) -> None:
    """If `old` exists, `new` gets its mode and access list, and its owner and group as far as this user may."""
    if not old.exists():
        return
    status = old.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.chown(new, owner, group)
    with suppress(PermissionError):  # FAT and some network file systems have no modes
        shutil.copystat(old, new)
        os.utime(new)
        if new.stat().st_gid != status.st_gid:  # another group gets no more than everyone had
            new.chmod(stat.S_IMODE(status.st_mode) & (~0o070 | (status.st_mode & 0o007) << 3))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One process at a time. Locking the folder itself leaves no file behind."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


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
