"""The C++ of the `aot` operators: built once, and kept at a path that saved graphs can rely on."""

import atexit
import ctypes
import mmap
import platform
import re
import shutil
import tempfile
from pathlib import Path

import jinja2
import mindspore as ms
from mindspore._c_expression.typing import type_to_type_id

from tbe_ops import bridge
from tbe_ops.core.declarations import DTYPES, framework_declarations
from tbe_ops.core.errors import ToolchainError
from tbe_ops.core.files import locked, replacing
from tbe_ops.core.locations import IMPL, PACKAGE
from tbe_ops.deploy import sources
from tbe_ops.native import cache, host

_NAME = "mindspore.so"  # MindIR files hold this name and the cache's directory: neither may ever change
_FOLDER = Path(__file__).parent
_MINDSPORE = Path(ms.__file__).parent


def load() -> Path:
    """Build the library if need be, load it, and return the path by which MindSpore is to name it."""
    if ":" in str(cache.directory().resolve()):
        raise ToolchainError(f"MindSpore cannot load from {cache.directory()}, which has a colon; set TBE_OPS_CACHE")
    bridge.load()
    digest = cache.source_digest(_FOLDER, bridge.INCLUDE, PACKAGE / "deploy", IMPL)
    return cache.fetch("mindspore", (digest, ms.__version__, platform.machine(), platform.libc_ver()), _build, _publish)


def _publish(built: Path) -> Path:
    folder = built.parent
    if folder != cache.directory():  # the cache is unusable, and `built` is about to go
        folder = Path(tempfile.mkdtemp(prefix="tbe-ops-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    # MindSpore opens the real path. The loader knows an open library by that name, so this process keeps its own
    # build when another release replaces the file. The lock keeps that from happening before it is open.
    path, content = folder.resolve() / _NAME, built.read_bytes()
    with locked(folder):
        if not path.is_file() or path.read_bytes() != content:
            with replacing(path, mode=0o600) as draft:
                draft.write_bytes(content)
        ctypes.CDLL(str(path))
    return path


def _build(library: Path) -> None:
    sources.write_sources(library.parent, sources.SHAPE_SOURCES)
    template = jinja2.Template(
        (_FOLDER / "operators.cc.j2").read_text(encoding="utf-8"), trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    dtype_ids = {name: type_to_type_id(getattr(ms, name)) for name in DTYPES}
    source = library.with_name("operators.cc")
    text = template.render(
        declarations=framework_declarations().values(), node_methods=_node_methods(), dtype_ids=dtype_ids
    )
    source.write_text(text, encoding="utf-8")
    flags = ["-std=c++17", "-O1", "-fvisibility=hidden", f"-D_GLIBCXX_USE_CXX11_ABI={int(_has_cxx11_strings())}"]
    includes = [f"-iquote{folder}" for folder in (library.parent, _FOLDER, bridge.INCLUDE)]
    host.link_library([source, *flags, *includes, "-ldl"], library, "C++")


def _node_methods() -> list[str]:
    """How an operator reads its node's attributes, as the installed MindSpore declares it."""
    header = next((_MINDSPORE / "include").rglob("custom_aot_extra.h"), None)
    if header is None:
        raise ToolchainError(f"MindSpore {ms.__version__} has no custom_aot_extra.h under {_MINDSPORE / 'include'}")
    return re.findall(r"virtual [^;]+ = 0;", header.read_text(encoding="utf-8"))


def _has_cxx11_strings() -> bool:
    """Which of libstdc++'s two layouts of std::string MindSpore was built with."""
    with (
        (_MINDSPORE / "lib" / "libmindspore_core.so").open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as core,
    ):
        return core.find(b"_ZN9mindspore14TypeIdToStringB5cxx11") >= 0
