"""Finding an installed CANN toolkit, and running its tools."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from tbe_ops.core.errors import ToolchainError

VENDOR = "tbe_ops"

_VARIABLES = ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME")
# `cann` is the toolkit's folder from 8.5.
_DEFAULTS = tuple(
    f"{root}/{folder}" for root in ("~/Ascend", "/usr/local/Ascend") for folder in ("cann", "ascend-toolkit/latest")
)
_TOOL_FOLDERS = ("bin", "compiler/bin", "python/site-packages/bin")
_SECONDS_TO_DIE = 5
_SET_ENV = "run `source <Ascend>/cann/set_env.sh` in this shell (before CANN 8.5, ascend-toolkit/set_env.sh)"


def locate_toolkit() -> tuple[Path, str]:
    """The toolkit's folder, and what named it. A variable that is set but wrong is an error, never passed over."""
    named = [(name, os.environ.get(name, "")) for name in _VARIABLES]
    named.append(("ASCEND_OPP_PATH", os.path.dirname(os.environ.get("ASCEND_OPP_PATH", "").rstrip("/"))))
    for source, home in named:
        if home:
            if not Path(home, "opp").is_dir():
                raise ToolchainError(
                    f"{source} points to {home}, which is no CANN toolkit (it has no opp/): {_SET_ENV}"
                )
            return Path(home).absolute(), source
    for home in map(os.path.expanduser, _DEFAULTS):
        if Path(home, "opp").is_dir():
            return Path(home), "default location"
    raise ToolchainError(
        f"no CANN toolkit found: ASCEND_HOME_PATH is not set, and there is none in {' or '.join(_DEFAULTS)}. "
        f"Install the toolkit, then {_SET_ENV}"
    )


def find_toolkit() -> Path:
    """The folder that `set_env.sh` calls ASCEND_HOME_PATH. If there is none, ToolchainError says what is missing."""
    return locate_toolkit()[0]


def find_opp() -> Path:
    """The operator library that CANN's tools read, which holds `vendors/`."""
    opp = Path(os.environ.get("ASCEND_OPP_PATH") or find_toolkit() / "opp").absolute()
    if not opp.is_dir():
        raise ToolchainError(f"{opp} does not exist; ASCEND_OPP_PATH must name the toolkit's opp folder")
    return opp


def find_tool(toolkit: Path, name: str) -> Path:
    folders = [*(str(toolkit / folder) for folder in _TOOL_FOLDERS), *os.get_exec_path()]
    found = shutil.which(name, path=os.pathsep.join(folders))
    if found is None:
        raise ToolchainError(f"{name} is neither in {toolkit} nor on PATH. It comes with CANN's toolkit: {_SET_ENV}")
    return Path(found).absolute()


def toolkit_version(toolkit: Path) -> str | None:
    try:
        lines = (toolkit / "opp" / "version.info").read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError:
        return None
    fields = dict(line.strip().partition("=")[::2] for line in lines)
    # Before 8.5, `version_dir` is the release, such as 8.1.RC1, and `Version` the number of this one component.
    # From 8.5, `version_dir` is just "cann", and `Version` is the release.
    folder = fields.get("version_dir", "")
    return folder if folder[:1].isdigit() else fields.get("Version")


def is_at_least(toolkit: Path | None, major: int, minor: int) -> bool:
    """False if the toolkit's version is unknown."""
    numbers = re.findall(r"\d+", (toolkit and toolkit_version(toolkit)) or "")
    return [*map(int, numbers), 0][:2] >= [major, minor]


def numpy_advice(toolkit: Path | None) -> str | None:
    """What to know about NumPy, unless this toolkit is known to take NumPy 2."""
    if is_at_least(toolkit, 9, 0):
        return None
    return "CANN before 9.0 needs NumPy 1 in the python3 on PATH, so keep tbe-ops in an environment of its own."


class TimeLimitError(ToolchainError):
    def __init__(self, tool: str, seconds: float, printed: str) -> None:
        super().__init__(f"{tool} did not finish within {seconds:g} s, and was stopped")
        self.printed = printed


def run_tool(
    command: Sequence[str],
    *,
    folder: Path | None = None,
    variables: Mapping[str, str] | None = None,
    seconds: float | None = None,
) -> tuple[int, str]:
    """Run a tool without a shell. Returns its exit status and all that it printed.

    After `seconds` it is killed with all that it started, since what hangs on an NPU is a child of the tool.
    """
    # Not a pipe, which a child that is stuck in the driver would hold open.
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        try:
            tool = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, **(variables or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=seconds is not None,
            )
        except OSError as error:
            raise ToolchainError(f"cannot start {command[0]}: {error.strerror}") from error
        try:
            with suppress(subprocess.TimeoutExpired):
                tool.wait(seconds)
        finally:
            if is_stopped := tool.poll() is None:
                (os.kill if seconds is None else os.killpg)(tool.pid, signal.SIGKILL)
                with suppress(subprocess.TimeoutExpired):
                    tool.wait(_SECONDS_TO_DIE)
        output.seek(0)
        if is_stopped and seconds is not None:
            raise TimeLimitError(Path(command[0]).name, seconds, output.read())
        return tool.returncode, output.read()
