"""The native library that registers the operators with TensorFlow, built on first use and cached."""

import functools
import platform
from pathlib import Path
from types import ModuleType

import jinja2
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from tbe_ops import bridge
from tbe_ops.core.declarations import packaged_declarations
from tbe_ops.core.errors import ToolchainError
from tbe_ops.deploy import sources
from tbe_ops.native import cache, host

_FOLDER = Path(__file__).parent


@functools.cache
def load() -> ModuleType:
    """Register the operators, and return TensorFlow's Python wrappers of them."""
    bridge.load()
    template = jinja2.Template((_FOLDER / "library.cc.j2").read_text("utf-8"), trim_blocks=True, lstrip_blocks=True)
    files = {name: sources.generate(name) for name in sources.TENSORFLOW_SOURCES}
    files["library.cc"] = template.render(declarations=packaged_declarations().values())
    files["kernels.h"] = (_FOLDER / "kernels.h").read_text("utf-8")
    # Only glue is compiled here, and optimising TensorFlow's headers would take much longer.
    flags = ["-O0", "-s", "-w", "-DNDEBUG", "-fvisibility=hidden", f"-iquote{bridge.INCLUDE}"]
    flags += [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]

    def build(library: Path) -> None:
        for name, text in files.items():
            library.with_name(name).write_text(text, "utf-8")
        host.link_library([library.with_name("library.cc"), *flags], library, "C++")

    versions = (tf.version.VERSION, tf.version.GIT_VERSION, platform.machine(), platform.libc_ver())
    return cache.fetch("tensorflow", (files, flags, cache.source_digest(bridge.INCLUDE), versions), build, _open)


def _open(library: Path) -> ModuleType:
    # TensorFlow would ignore the second declaration, and fail later over having two kernels.
    if any(op_def_registry.get(each.op_type) for each in packaged_declarations().values()):
        raise ToolchainError(
            "another library has declared our operators to TensorFlow; "
            "a process can load libtbe_ops_npu.so or tbe_ops.tensorflow, but not both"
        )
    try:
        return tf.load_op_library(str(library))
    except tf.errors.OpError as error:
        raise ToolchainError(f"TensorFlow cannot load {library}: {error.message}") from error
