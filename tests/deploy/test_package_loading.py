"""What build.sh links must survive CANN's loader, which from 8.5 closes libraries whose registrations it keeps.

The script is the package's own. The C++ is not, as that needs CANN's headers: each source here only registers a
function when it is loaded, as REG_OP and REGISTER_CUSTOM_OP do.
"""

import os
import signal
import subprocess
import sys

import pytest

from tbe_ops.deploy.package import BUILD_SCRIPT, LIBRARIES
from tbe_ops.deploy.sources import CANN_SOURCES, write_sources

SOURCES = [name for name in CANN_SOURCES if name.endswith(".cc")]

REGISTRY = """
static int (*registered[16])(), count;
extern "C" int Register(int (*function)()) { registered[count] = function; return ++count; }
extern "C" int CallAll() { int sum = 0; for (int i = 0; i < count; ++i) sum += registered[i](); return sum; }
"""

PLUGIN = """
extern "C" int Register(int (*function)());
static int registration = Register([] { return 1; });
"""

# As AddSoToRegistry, in op_impl_space_registry_v2_impl.cc of CANN 8.5's metadef.
LOADER = """
import _ctypes, ctypes, os, resource, sys

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
registry = ctypes.CDLL(sys.argv[1])
for path in sys.argv[2:]:
    library = ctypes.CDLL(path, os.RTLD_NOW | os.RTLD_GLOBAL)
    if not hasattr(library, "GetRegisteredOpNum"):
        _ctypes.dlclose(library._handle)
print(registry.CallAll())
"""


@pytest.fixture(scope="module")
def toolkit(tmp_path_factory):
    home = tmp_path_factory.mktemp("toolkit")
    for folder in ("include/register", "lib64"):
        (home / folder).mkdir(parents=True)
    (home / "include/register/op_impl_registry.h").touch()
    (home / "lib64/librt2_registry.a").write_text("!<arch>\n")
    for name, source in {"register": REGISTRY, "graph": "", "exe_graph": ""}.items():
        command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", home / f"lib64/lib{name}.so"]
        subprocess.run(command, input=source, text=True, check=True)
    return home


def build_and_load(toolkit, vendor, libraries):
    (vendor / "src").mkdir()
    for name in SOURCES:
        (vendor / "src" / name).write_text(PLUGIN)
    variables = os.environ | {"ASCEND_HOME_PATH": str(toolkit), "LD_LIBRARY_PATH": str(toolkit / "lib64")}
    subprocess.run(["sh", vendor / BUILD_SCRIPT], env=variables, check=True)
    command = [sys.executable, "-c", LOADER, "libregister.so", *(vendor / library for library in libraries)]
    return subprocess.run(command, env=variables, capture_output=True, text=True, check=False)


def test_what_a_library_registered_can_be_called_after_it_is_closed(toolkit, tmp_path):
    write_sources(tmp_path, [BUILD_SCRIPT])
    done = build_and_load(toolkit, tmp_path, LIBRARIES)
    assert (done.returncode, done.stdout) == (0, f"{len(SOURCES)}\n"), done.stderr


def test_this_loader_crashes_on_a_library_that_can_be_unloaded(toolkit, tmp_path):
    write_sources(tmp_path, [BUILD_SCRIPT])
    script = tmp_path / BUILD_SCRIPT
    script.write_text(script.read_text().replace(",-z,nodelete", ""))
    assert build_and_load(toolkit, tmp_path, LIBRARIES[:1]).returncode == -signal.SIGSEGV
