"""A folder laid out like CANN's toolkit, with small programs in place of its tools.

`add_strict_tools` gives it the programs of fake_tools/, which refuse what Huawei's source refuses. `add_tool` gives it
one that answers as a test says.
"""

import functools
import json
import os
import shutil
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from tbe_ops.core.declarations import declarations
from tbe_ops.deploy.package import LIBRARIES, write_package

_SYSTEM_PATH = os.environ["PATH"]
_TOOLS = Path(__file__).with_name("fake_tools")

# Links an empty library with the options that build.sh gives, since the sources need CANN's headers.
_COMPILER = """
arguments = [["-x", "c++", os.devnull, "-x", "none"] if word.endswith(".cc") else [word] for word in sys.argv[1:]]
os.execvp("g++", ["g++", *sum(arguments, [])])
"""

_PRELUDE = """\
import json, os, sys
from pathlib import Path
sys.path.append({tools!r})
with open({calls!r}, "a") as calls:
    print(json.dumps(sys.argv), file=calls)
options = dict(argument[2:].split("=", 1) for argument in sys.argv[1:] if "=" in argument)
"""


def forget_cann(monkeypatch, tmp_path):
    for name in ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME", "ASCEND_OPP_PATH", "ASCEND_CUSTOM_OPP_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("tbe_ops.deploy.toolkit._DEFAULTS", (str(tmp_path / "nowhere"),))
    monkeypatch.setenv("PATH", str(tmp_path / "path"))


class FakeCann:
    def __init__(self, monkeypatch, tmp_path):
        forget_cann(monkeypatch, tmp_path)
        self.home = tmp_path / "昇腾 toolkit"
        self._monkeypatch = monkeypatch
        self.vendors = self.home / "opp/vendors"
        self._calls = tmp_path / "calls.jsonl"
        self._calls.touch()
        for folder in ("opp", "bin"):
            (self.home / folder).mkdir(parents=True)
        monkeypatch.setenv("ASCEND_HOME_PATH", str(self.home))
        monkeypatch.setenv("PATH", str(self.home / "bin"))

    def add_tool(self, name, source):
        tool = self.home / "bin" / name
        prelude = _PRELUDE.format(calls=str(self._calls), tools=str(_TOOLS))
        tool.write_text(f"#!{sys.executable}\n{prelude}{textwrap.dedent(source)}")
        tool.chmod(0o755)

    def add_strict_tools(self):
        """Also what build.sh needs, so that `install` and `check` build a package with libraries that load."""
        self.add_tool("atc", "import fake_atc; sys.exit(fake_atc.main(sys.argv[1:]))")
        self.add_tool("msopst", "import fake_msopst; fake_msopst.main(sys.argv[1:])")
        self.add_tool("empty-c++", _COMPILER)
        libraries = [f"lib64/lib{name}" for name in ("graph.so", "register.so", "exe_graph.so", "rt2_registry.a")]
        for name in ("include/register/op_impl_registry.h", *libraries):
            (self.home / name).parent.mkdir(parents=True, exist_ok=True)
            (self.home / name).write_text("!<arch>\n")  # to the linker, an empty archive
        self._monkeypatch.setenv("CXX", "empty-c++")
        self._monkeypatch.setenv("PATH", os.pathsep.join([str(self.home / "bin"), _SYSTEM_PATH]))
        return self

    def calls(self, name):
        calls = map(json.loads, self._calls.read_text().splitlines())
        return [arguments for tool, *arguments in calls if tool.endswith(f"/{name}")]


def fake_package(directory, content="library"):
    """What the installer looks at in a built package. Linking a real one needs CANN's libraries."""
    vendor = directory / "vendors/tbe_ops"
    files = dict.fromkeys([*LIBRARIES, "op_impl/ai_core/tbe/tbe_ops_impl/dynamic/__init__.py"], content)
    ops_info = json.dumps({declaration.op_type: {} for declaration in declarations().values()})
    files["op_impl/ai_core/tbe/config/ascend910b/aic-ascend910b-ops-info.json"] = ops_info
    for name, text in files.items():
        (vendor / name).parent.mkdir(parents=True, exist_ok=True)
        (vendor / name).write_text(text)
    return vendor


@functools.cache
def _built_once():
    folder = tempfile.TemporaryDirectory()
    with pytest.MonkeyPatch.context() as monkeypatch:
        cann = FakeCann(monkeypatch, Path(folder.name)).add_strict_tools()
        return folder, write_package(Path(folder.name), toolkit=cann.home)


def loadable_package(directory):
    """A copy of the real package, but that its libraries are empty. The strict tools accept it."""
    return shutil.copytree(_built_once()[1], directory / "vendors/tbe_ops", symlinks=True)


def snapshot(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
