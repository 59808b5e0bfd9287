"""The part of `tbe-ops check --backend npu` that goes through PyTorch."""

import json
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from tbe_ops.deploy.custom_opp_path import CUSTOM_PATH
from tbe_ops.deploy.npu_check import HANG_ADVICE
from tbe_ops.deploy.toolkit import TimeLimitError, run_tool

_ROUTES = {"eager": "eager mode", "graph": "torchair's graphs"}


def routes() -> list[str]:
    """None without torch_npu, which is only looked for: it would bring CANN's compiler into this process."""
    return list(_ROUTES) if find_spec("torch_npu") else []


def check_route(route: str, names: Sequence[str], vendor: Path, folder: Path, seconds: float) -> list[dict[str, Any]]:
    """A row for each case that was started on the NPU, with the package in `vendor`. Files go in `folder`."""
    results, log = folder / f"torch_npu-{route}.jsonl", folder / f"torch_npu-{route}.log"
    results.write_bytes(b"")
    command = [sys.executable, "-m", "tbe_ops.torch.npu.trial", route, str(results), *names]
    try:
        status, printed = run_tool(command, folder=folder, variables={CUSTOM_PATH: str(vendor)}, seconds=seconds)
        hang = None
    except TimeLimitError as error:
        status, printed, hang = 0, error.printed, f"{error}. {HANG_ADVICE}"
    log.write_text(printed, encoding="utf-8")
    lines = map(json.loads, results.read_text(encoding="utf-8").splitlines())
    rows = list({(row["operator"], row["case"]): row for row in lines}.values())  # a case's last line counts
    if hang:
        rows.append({"operator": None, "case": None, "faults": [hang]})
    if status and not any(row["faults"] for row in rows):
        last_words = "".join(printed.strip().splitlines()[-1:])
        rows.append({"operator": None, "case": None, "faults": [f"Python ended with status {status}: {last_words}"]})
    return [{"route": route, **row, "passed": not row["faults"], "log": log if row["faults"] else None} for row in rows]


def print_rows(rows: Sequence[dict[str, Any]]) -> None:
    for route, title in _ROUTES.items():
        own = [row for row in rows if row["route"] == route]
        for row in own:
            if row["faults"]:
                case = f", {row['operator']} {row['case']}" if row["operator"] else ""
                click.echo(f"FAIL torch_npu in {title}{case}: {'; '.join(row['faults'])}\n     {row['log']}")
        if cases := [row for row in own if row["operator"]]:
            click.echo(
                f"Through torch_npu in {title}, {sum(row['passed'] for row in cases)} of {len(cases)} cases passed."
            )
