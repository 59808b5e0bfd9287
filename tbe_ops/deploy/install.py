"""Putting the vendor package into CANN's operator library, taking it out, and finding it there."""

import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tbe_ops.core.chips import Chip
from tbe_ops.core.errors import ArgumentError, ToolchainError
from tbe_ops.core.files import exchange, keep_permissions, locked, writing
from tbe_ops.deploy.custom_opp_path import CUSTOM_PATH, entries, refusal
from tbe_ops.deploy.load_priority import encoding_warning, read_priority, why_unloaded, write_priority
from tbe_ops.deploy.package import (
    BUILD_SCRIPT,
    LIBRARIES,
    can_be_unloaded,
    check_removable,
    is_foreign,
    is_package,
    ops_info_path,
)
from tbe_ops.deploy.toolkit import VENDOR, find_opp, is_at_least

_REBUILD = "run `tbe-ops install` without --from, or `tbe-ops package` for a copy outside CANN"


def built_package(folder: Path) -> Path:
    """The vendor folder in what `tbe-ops package -o` wrote, given that folder, its `vendors`, or the vendor itself."""
    vendor = next(filter(is_package, (folder / "vendors" / VENDOR, folder / VENDOR, folder)), None)
    if vendor is None or is_foreign(vendor):
        raise ArgumentError(f"{folder} holds no vendors/{VENDOR} of ours; write one with `tbe-ops package -o DIR`")
    if missing := _missing_libraries(vendor):
        raise ArgumentError(f"{vendor} is not built for this machine: run its {BUILD_SCRIPT} here. It lacks {missing}")
    return vendor


def install_package(vendor: Path, opp: Path) -> Path:
    """Copy a built vendor folder into `opp`, in place of any earlier one. A failure leaves things as they were."""
    with _locked_vendors(opp) as (vendors, scratch):
        target, config, staged = vendors / VENDOR, vendors / "config.ini", scratch / "new"
        check_removable(target)
        priority = read_priority(config)
        shutil.copytree(vendor, staged, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
        for path in (staged, *staged.rglob("*")):  # one user installs, and others convert
            if not path.is_symlink():
                path.chmod(0o755 if path.is_dir() or path.suffix in (".so", ".sh") else 0o644)
        keep_permissions(target, staged)
        exchange(staged, target)
        try:
            write_priority(config, priority if VENDOR in priority else [VENDOR, *priority])
        except BaseException:
            exchange(staged, target)
            raise
    return target


def uninstall_package(opp: Path) -> bool:
    """Returns whether there was anything to remove."""
    if VENDOR not in read_priority(opp / "vendors/config.ini") and not os.path.lexists(opp / "vendors" / VENDOR):
        return False
    with _locked_vendors(opp) as (vendors, scratch):
        check_removable(vendors / VENDOR)
        config = vendors / "config.ini"
        write_priority(config, [name for name in read_priority(config) if name != VENDOR])
        exchange(scratch / "old", vendors / VENDOR)
    return True


def find_installed() -> Path:
    """The copy that CANN would load. If there is none, ToolchainError says why."""
    for entry in entries():
        # An entry that is refused is not passed over: some parts of CANN would still load from it.
        if is_package(Path(os.path.expanduser(entry.strip()))):
            if reason := refusal(entry):
                raise ToolchainError(
                    f"CANN cannot use {entry!r} in {CUSTOM_PATH}: {reason}. "
                    "Correct the entry or move the package; or drop the entry and run `tbe-ops install`"
                )
            if is_foreign(Path(entry)):
                raise ToolchainError(f"{entry} in {CUSTOM_PATH} is not a package of tbe-ops; drop that entry")
            return Path(entry)
    vendors = find_opp() / "vendors"
    if is_foreign(vendors / VENDOR):
        raise ToolchainError(f"{vendors / VENDOR} is not a package of tbe-ops: move it away and run `tbe-ops install`")
    if not is_package(vendors / VENDOR):
        unused = f". No entry of {CUSTOM_PATH} is a package's own folder, .../vendors/{VENDOR}" if entries() else ""
        raise ToolchainError(f"the operators are not installed in {vendors}: run `tbe-ops install`{unused}")
    if reason := why_unloaded(vendors / "config.ini", VENDOR):
        raise ToolchainError(f"{reason}: run `tbe-ops install`")
    return vendors / VENDOR


def check_age(vendor: Path) -> list[str]:
    """Raise ToolchainError for a package that would crash this CANN. Warn of one that would crash a later CANN."""
    if not can_be_unloaded(vendor):
        return []
    fault = f"{vendor} was built by an earlier tbe-ops and crashes CANN from 8.5. It must be built again: {_REBUILD}"
    if is_at_least(find_opp().parent, 8, 5):
        raise ToolchainError(fault)
    return [fault]


def config_warnings() -> list[str]:
    with suppress(ToolchainError):  # a package in ASCEND_CUSTOM_OPP_PATH is found without a toolkit
        if warning := encoding_warning(find_opp() / "vendors/config.ini"):
            return [warning]
    return []


def check_installed(chip: Chip, op_types: Collection[str]) -> list[str]:
    """Raise ToolchainError unless CANN would find these operators for the chip. Returns warnings."""
    vendor = find_installed()
    if missing := _missing_libraries(vendor):
        raise ToolchainError(f"{vendor} lacks {missing}: run `tbe-ops install`")
    ops_info = ops_info_path(vendor, chip.short_name)
    try:
        listed = json.loads(ops_info.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:  # the whole family
        listed = {}
    except (OSError, ValueError) as error:
        raise ToolchainError(f"cannot read {ops_info} ({error}): run `tbe-ops install`") from None
    if absent := [op_type for op_type in op_types if op_type not in listed]:
        raise ToolchainError(
            f"{vendor} has no {' or '.join(absent)} for {chip.name}, so it was built by an earlier tbe-ops or is "
            f"damaged. It must be built again: {_REBUILD}"
        )
    return check_age(vendor) + config_warnings()


def _missing_libraries(vendor: Path) -> str:
    return ", ".join(library for library in LIBRARIES if not (vendor / library).is_file())


@contextmanager
def _locked_vendors(opp: Path) -> Iterator[tuple[Path, Path]]:
    """Yields `vendors/`, which no other installer of ours is changing, and an empty folder on its file system."""
    vendors = opp / "vendors"
    scratch = vendors / f".{VENDOR}.partial"
    try:
        if not vendors.is_dir():
            vendors.mkdir(exist_ok=True)
            vendors.chmod(0o755)
        with locked(vendors):
            shutil.rmtree(scratch, ignore_errors=True)  # of an installer that was killed
            scratch.mkdir()
            try:
                with writing(vendors / VENDOR, scratch):
                    yield vendors, scratch
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    except PermissionError as error:
        raise ToolchainError(
            f"no permission for {error.filename}. Run this as the user who installed CANN, or leave CANN as it is: "
            f"run `tbe-ops package -o DIR`, then export {CUSTOM_PATH} as it says"
        ) from None
