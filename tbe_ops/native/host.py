"""What this machine offers: vector instructions, cores and a C compiler."""

import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tbe_ops.core.errors import ArgumentError, ToolchainError
from tbe_ops.core.interruptions import interruptible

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

    @property
    def converts_float16(self) -> bool:
        return "f16c" in self.flags or self.machine == "aarch64"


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
    if not setting.isdecimal() or len(setting) > 9 or not 1 <= int(setting) <= MAX_THREADS:
        raise ArgumentError(f"TBE_OPS_THREADS is {setting!r}; it must be a whole number from 1 to {MAX_THREADS}")
    return int(setting)


def find_compiler(language: str = "C") -> list[str]:
    """The command in `CC` or `CXX`, or else the first such compiler on the path."""
    variable, *usual = _COMPILERS[language]
    try:
        named = shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise ToolchainError(f"{_setting(language)}, which is not a command: {str(error).lower()}") from None
    for command in [named] if named else [[name] for name in usual]:
        if shutil.which(command[0]):
            return command
    remedy = f"install {usual[1]} or {usual[2]}, or name one in {variable}"
    if named:
        remedy = f"{_setting(language)}, and there is no program {named[0]!r}; correct or unset {variable}"
    raise ToolchainError(f"no {language} compiler found: {remedy}")


def _setting(language: str) -> str:
    variable = _COMPILERS[language][0]
    return f"{variable} is {os.environ[variable]!r}" if os.environ.get(variable) else f"{variable} is not set"


def link_library(arguments: Sequence[str | Path], library: Path, language: str = "C") -> None:
    """Make a shared library from sources or object files."""
    command = [*find_compiler(language), "-shared", "-fPIC", "-O2", *map(str, arguments), "-o", str(library)]
    failed = f"the {language} compiler failed ({_setting(language)}): {shlex.join(command)}"
    try:
        with interruptible():
            result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise ToolchainError(f"{failed}\nIt cannot be run: {error.strerror}") from None
    if result.returncode or not library.is_file():
        raise ToolchainError(f"{failed}\n{result.stderr.strip() or 'It wrote no library.'}")


def check_compiler(language: str) -> None:
    """Build a library of one function."""
    with tempfile.TemporaryDirectory(prefix="tbe-ops-") as scratch:
        source = Path(scratch, "probe.c" if language == "C" else "probe.cc")
        source.write_text("int probe(void) { return 0; }\n", encoding="ascii")
        link_library([source], source.with_suffix(".so"), language)


def describe(problems: list[str] | None = None) -> dict[str, object]:
    """What cannot be found is None, and the reason is added to `problems`."""
    found: dict[str, object] = {"name": _cpuinfo().get("model name", platform.machine())}
    looks: dict[str, Callable[[], object]] = {
        "features": lambda: instruction_set().name,
        "threads": thread_count,
        "c_compiler": lambda: shlex.join(find_compiler()),
    }
    for item, look in looks.items():
        try:
            found[item] = look()
        except (ArgumentError, ToolchainError) as error:
            found[item] = None
            if problems is not None:
                problems.append(str(error))
    return found
