"""`tbe-ops doctor`."""

import os
import platform
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import click

from tbe_ops._version import __version__
from tbe_ops.cli.output import FAILED, json_option, print_json, print_table
from tbe_ops.core.errors import ArgumentError, ToolchainError
from tbe_ops.deploy.toolkit import find_tool, locate_toolkit, numpy_advice, toolkit_version

_LIBRARIES = ("apache-tvm", "apache-tvm-ffi", "numpy", "ml_dtypes")

# Each framework, with the other names that it is distributed under.
_FRAMEWORKS = {
    "torch": (),
    "torch-npu": (),
    "tensorflow": ("tensorflow-cpu", "tensorflow-aarch64"),
    "mindspore": ("mindspore-ascend",),
    "onnx": (),
    "onnxruntime": ("onnxruntime-cann", "onnxruntime-gpu"),
}


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Show the CPU, kernel cache, CANN, vendor package and frameworks found here.

    The exit status is 1 if something that the CPU backend needs is missing, or if CC, CXX or a TBE_OPS_ variable
    has a value that cannot be used. CANN and the frameworks are optional.
    """
    from tbe_ops.native import cache, host

    problems: list[str] = []

    def attempt(look: Callable[[], Any]) -> Any:
        try:
            return look()
        except (ArgumentError, ToolchainError, OSError) as error:
            problems.append(str(error))
            return None

    report: dict[str, Any] = {
        "version": __version__,
        "python": platform.python_version(),
        "cpu": host.describe(problems),
        "cache": attempt(cache.describe),
        "libraries": {name: _version([name]) for name in _LIBRARIES},
        "cann": attempt(_find_cann),
        "package": _find_package(),
        "frameworks": {name: _version([name, *others]) for name, others in _FRAMEWORKS.items()},
    }
    problems += [f"{name} is not installed" for name, version in report["libraries"].items() if version is None]
    if report["cpu"]["c_compiler"]:
        attempt(lambda: host.check_compiler("C"))
    if os.environ.get("CXX"):
        attempt(lambda: host.check_compiler("C++"))
    attempt(_check_tuning_file)
    if (vector_cores := os.environ.get("TBE_OPS_VECTOR_CORES", "")).strip() not in ("", "1", "2"):
        problems.append(f"TBE_OPS_VECTOR_CORES is {vector_cores!r}, but must be 1 or 2")
    advice = report["cann"] and numpy_advice(Path(report["cann"]["path"]))
    notes = [advice] if advice else []
    if report["cache"] and (obstacle := cache.obstacle()):
        (problems if os.environ.get("TBE_OPS_CACHE") else notes).append(obstacle)

    if as_json:
        print_json(report | {"notes": notes, "problems": problems})
    else:
        print_table(["Part", "Item", "Found"], _rows(report))
        for note in notes:
            click.echo(f"Note: {note}")
        for problem in problems:
            click.echo(f"Problem: {problem}")
    if problems:
        raise click.exceptions.Exit(FAILED)


def _rows(report: dict[str, Any]) -> Iterable[list[str]]:
    for part, found in report.items():
        for index, (item, value) in enumerate((found if isinstance(found, dict) else {"": found}).items()):
            yield ["" if index else part, item, "not found" if value is None else str(value)]


def _version(distributions: Iterable[str]) -> str | None:
    """Read from metadata, since importing a framework takes seconds."""
    return next((found.version for name in distributions for found in metadata.distributions(name=name)), None)


def _check_tuning_file() -> None:
    from tbe_ops.emulator.cycles import tuning_file

    if setting := os.environ.get("TBE_OPS_TUNING"):
        if not os.path.isfile(setting):
            raise ArgumentError(f"TBE_OPS_TUNING is {setting!r}, which is not a file")
        try:
            tuning_file.read(Path(setting))
        except ArgumentError as error:
            raise ArgumentError(f"TBE_OPS_TUNING: {error}") from None


def _find_cann() -> dict[str, str | None] | None:
    try:
        toolkit, source = locate_toolkit()
    except ToolchainError:
        return None
    atc = None
    with suppress(ToolchainError):
        atc = str(find_tool(toolkit, "atc"))
    return {"path": str(toolkit), "found_by": source, "version": toolkit_version(toolkit), "atc": atc}


def _find_package() -> dict[str, Any]:
    from tbe_ops.deploy.install import check_age, config_warnings, find_installed

    try:
        vendor = find_installed()
        warnings = check_age(vendor) + config_warnings()
        return {"installed": True, "path": str(vendor)} | ({"warning": "; ".join(warnings)} if warnings else {})
    except (ToolchainError, ArgumentError, OSError) as error:
        return {"installed": False, "reason": str(error)}
