"""What an operator offers to `tbe-ops profile` and `tbe-ops tune`, and what is reported of any kernel."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from tbe_ops.emulator.aicore.trace import Trace
from tbe_ops.emulator.cycles.budget import Budget
from tbe_ops.emulator.cycles.constants import hbm_bytes_per_us
from tbe_ops.emulator.cycles.model import ModelledLaunch, time_launch
from tbe_ops.emulator.cycles.search import TilingSpace
from tbe_ops.emulator.tbe.tik.program import TikProgram, capacities


class Profile(NamedTuple):
    report: dict[str, Any]  # as `--json` prints it
    timing: ModelledLaunch


class Setting(NamedTuple):
    """An option of the commands, and a keyword argument of the profiler's functions."""

    name: str
    values: Sequence[str] | type  # choices, of which the first is the default; `bool` for a flag; or `int`
    help: str


class Profiler(NamedTuple):
    """`PROFILERS` in an operator's profile.py has one by function name. Its functions take `soc, shape, **settings`."""

    summary: str
    axes: str  # of `--shape`, such as "M,K,N"
    settings: Sequence[Setting]
    profile: Callable[..., Profile]  # pays a `Budget` for all its launches before it times one
    headlines: Mapping[str, tuple[str, str]]  # a label and a format for each of its own figures
    tilings: Callable[..., AbstractContextManager[TilingSpace]] | None = None  # if it can be tuned
    tuning_summary: str = ""


DTYPE = Setting("dtype", ["float16", "bfloat16", "float32"], "Of the inputs.")
BANDWIDTH = {"bandwidth_utilisation": ("Share of memory bandwidth", "{:.1%}")}


def beside_bandwidth(
    operator: str,
    shape: Sequence[int],
    trace: Trace,
    sizes: Mapping[str, int],
    budget: Budget | None = None,
    **figures: Any,
) -> Profile:
    """For a kernel that at best moves each of its tensors once. `sizes` are theirs, in bytes."""
    (budget or Budget()).spend(trace)
    timing = time_launch(trace, sizes)
    share = sum(sizes.values()) / hbm_bytes_per_us(timing.chip) / timing.microseconds
    return describe(operator, shape, trace.program, timing, {"bandwidth_utilisation": share, **figures})


def describe(
    operator: str, shape: Sequence[int], program: TikProgram, timing: ModelledLaunch, figures: Mapping[str, Any]
) -> Profile:
    """`figures` are the operator's own."""
    report = {
        "operator": operator,
        "shape": list(shape),
        "soc": timing.chip.name,
        "basis": "modelled",
        "modelled_us": timing.microseconds,
        **figures,
        "bottleneck": timing.bottleneck,
        "launch_us": timing.launch_us,
        "cores": timing.cores,
        "hbm_bytes": timing.hbm_bytes,
        "workspace_bytes": sum(workspace.size for workspace in program.workspaces),
        "utilisation": timing.utilisation,
        "buffers": {
            scope: {"bytes": program.usage[scope], "capacity": capacity}
            for scope, capacity in capacities(timing.chip).items()
            if program.usage.get(scope)
        },
        "bytes_moved": dict(timing.bytes_moved),
    }
    return Profile(report, timing)
