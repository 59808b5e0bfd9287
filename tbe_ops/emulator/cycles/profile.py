"""What `tbe-ops profile` reports of any kernel."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tbe_ops.emulator.cycles.model import ModelledLaunch
from tbe_ops.emulator.tbe.tik.program import TikProgram, capacities


class Profile(NamedTuple):
    report: dict[str, Any]  # as `--json` prints it
    timing: ModelledLaunch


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
