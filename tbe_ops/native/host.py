"""What this machine offers: vector instructions, cores and a C compiler."""

import functools
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tbe_ops.core.errors import ArgumentError, ToolchainError

MAX_THREADS = 256  # the size of the pool in native/runtime.c
_COMPILERS = {"C": ("CC", "cc", "gcc", "clang"), "C++": ("CXX", "c++", "g++", "clang++")}


@dataclass(frozen=True)
class InstructionSet:
    name: str
    machine: str
    flags: frozenset[str]  # as /proc/cpuinfo spells them
    llvm_cpu: str
    register_bytes: int  # of the whole vector register file

    @property
    def has_bfloat16(self) -> bool:
        return "avx512_bf16" in self.flags


_X86_V3 = frozenset({"avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe"})
_X86_V4 = _X86_V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

# Best first.
INSTRUCTION_SETS = (
    InstructionSet("AVX-512 BF16", "x86_64", _X86_V4 | {"avx512_bf16"}, "x86-64-v4", 32 * 64),
    InstructionSet("AVX-512", "x86_64", _X86_V4, "x86-64-v4", 32 * 64),
    InstructionSet("AVX2", "x86_64", _X86_V3, "x86-64-v3", 16 * 32),
    InstructionSet("SSE2", "x86_64", frozenset(), "x86-64", 16 * 16),
    InstructionSet("NEON", "aarch64", frozenset(), "generic", 32 * 16),
)


@functools.cache
def _cpuinfo() -> dict[str, str]:
    try:
        first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return {}
    fields = (line.partition(":") for line in first_core.splitlines())
    return {name.strip(): value.strip() for name, _, value in fields}


def runnable_instruction_sets() -> list[InstructionSet]:
    flags = set(_cpuinfo().get("flags", "").split())
    return [isa for isa in INSTRUCTION_SETS if isa.machine == platform.machine() and isa.flags <= flags]


def instruction_set() -> InstructionSet:
    runnable = runnable_instruction_sets()
    if not runnable:
        raise ToolchainError(f"the CPU backend runs on x86_64 and aarch64 Linux, and this is {platform.machine()}")
    return runnable[0]


def thread_count() -> int:
    """`TBE_OPS_THREADS`, or else the number of cores this process may use."""
    setting = os.environ.get("TBE_OPS_THREADS", "").strip()
    if not setting:
        return min(len(os.sched_getaffinity(0)), MAX_THREADS)
    if not setting.isdecimal() or not 1 <= int(setting) <= MAX_THREADS:
        raise ArgumentError(f"TBE_OPS_THREADS is {setting!r}; it must be a whole number from 1 to {MAX_THREADS}")
    return int(setting)


def find_compiler(language: str = "C") -> list[str] | None:
    """The command in `CC` or `CXX`, or else the first such compiler on the path."""
    variable, *usual = _COMPILERS[language]
    named = shlex.split(os.environ.get(variable, ""))
    candidates = [named] if named else [[name] for name in usual]
    return next((command for command in candidates if shutil.which(command[0])), None)


def link_library(arguments: Sequence[str | Path], library: Path, language: str = "C") -> None:
    """Make a shared library from sources or object files."""
    compiler = find_compiler(language)
    if compiler is None:
        variable, _, gnu, clang = _COMPILERS[language]
        raise ToolchainError(f"no {language} compiler found: install {gnu} or {clang}, or name one in {variable}")
    command = [*compiler, "-shared", "-fPIC", "-O2", *map(str, arguments), "-o", str(library)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise ToolchainError(f"{shlex.join(command)} failed:\n{result.stderr.strip()}")


def describe() -> dict[str, object]:
    compiler = find_compiler()
    return {
        "name": _cpuinfo().get("model name", platform.machine()),
        "features": instruction_set().name,
        "threads": thread_count(),
        "c_compiler": shlex.join(compiler) if compiler else None,
    }
