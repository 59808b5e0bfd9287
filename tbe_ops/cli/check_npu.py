"""`tbe-ops check --backend npu`."""

import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from tbe_ops._version import __version__
from tbe_ops.backends.dispatch import DEFAULT_SOC
from tbe_ops.cli import check_torch_npu
from tbe_ops.cli.output import print_json, print_table, progress
from tbe_ops.core.chips import CHIPS, Chip
from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.files import writing
from tbe_ops.deploy.cases import chip_cases
from tbe_ops.deploy.npu_check import VECTOR_CORES, Checker, ModelOutcome, Outcome, batches, find_npu
from tbe_ops.deploy.package import write_package
from tbe_ops.deploy.plain_paths import plain_temporary_folder
from tbe_ops.deploy.toolkit import find_tool, find_toolkit, toolkit_version

_MODELS = {"onnx": "an ONNX model", "tensorflow": "a GraphDef"}
_PLAIN_ADVICE = f"If a product passes only with one Vector core, set {VECTOR_CORES}=1 wherever CANN compiles it."


def check_on_cann(names: Sequence[str], chips: Sequence[Chip], as_json: bool, seconds: float) -> bool:
    """Print the report, and return whether every case passed. Each run of a tool may take `seconds`."""
    started = time.perf_counter()
    npu = find_npu()
    chips = list({chip.name: chip for chip in chips}.values()) or [CHIPS.get(npu or "", CHIPS[DEFAULT_SOC])]
    served = [(chip, cases) for chip in chips if (cases := chip_cases(chip, names))]
    steps = batches(served)
    if not steps:
        raise ArgumentError(f"{' and '.join(chip.name for chip in chips)} cannot run {' or '.join(names)}")
    toolkit = find_toolkit()
    for tool in ["atc", *(["msopst"] if any(chip.name == npu for chip in chips) else [])]:
        find_tool(toolkit, tool)

    folder = Path(tempfile.mkdtemp(prefix="tbe-ops-check-", dir=plain_temporary_folder()))
    outcomes: list[Outcome] = []
    models: list[ModelOutcome] = []
    routes, through_torch = check_torch_npu.routes() if any(chip.name == npu for chip, _ in served) else [], []
    try:
        with writing(folder, folder), progress(len(steps) + len(served) + len(routes) + 1) as start:
            start("building the package")
            vendor = write_package(folder / "package", toolkit=toolkit)
            checker = Checker(toolkit, vendor, folder, seconds)
            for batch in steps:
                start(f"{batch.chip.name} {batch.cases[0].operator.name}, {len(batch.cases)} cases")
                outcomes += checker.check(batch, run=batch.chip.name == npu)
            for chip, cases in served:
                start(f"{chip.name}, an ONNX model and a GraphDef")
                models += checker.check_models(chip, cases)
            for route in routes:
                start(f"torch_npu, {route} mode")
                through_torch += check_torch_npu.check_route(route, names, vendor, folder, seconds)
    finally:
        passed = not any(outcome.faults for outcome in outcomes) and not any(model.faults for model in models)
        passed = passed and all(row["passed"] for row in through_torch)
        if passed:
            shutil.rmtree(folder, ignore_errors=True)

    report = {
        "passed": passed,
        "backend": "npu",
        "seconds": round(time.perf_counter() - started, 2),
        "version": __version__,
        "cann": toolkit_version(toolkit),
        "npu": npu,
        "logs": None if passed else folder,
        "cases": [_row(outcome) for outcome in outcomes],
        "models": [
            {**asdict(model), "passed": not model.faults, "log": model.log if model.faults else None}
            for model in models
        ],
        "torch_npu": through_torch,
    }
    (print_json if as_json else _print_report)(report)
    return passed


def _row(outcome: Outcome) -> dict[str, Any]:
    return {
        "operator": outcome.case.operator.name,
        "case": f"{outcome.chip.name} {outcome.case.label}" + ", one Vector core" * (outcome.vector_cores == 1),
        "soc": outcome.chip.name,
        "passed": not outcome.faults,
        "compiled": outcome.compiled,
        "ran": outcome.accuracy is not None,
        **(asdict(outcome.accuracy) if outcome.accuracy else {}),
        "faults": outcome.faults,
        "advice": outcome.advice + [_PLAIN_ADVICE] * bool(outcome.faults and outcome.vector_cores == 2),
        "log": outcome.log if outcome.faults else None,
    }


def _print_report(report: dict[str, Any]) -> None:
    rows = report["cases"]
    figures = {"mean_relative": "Mean rel.", "mean_limit": "Limit", "max_relative": "Max rel."}
    print_table(
        ["Operator", "Case", *figures.values(), "Result"],
        (
            [row["operator"], row["case"], *(f"{row[key]:.1e}" if row["ran"] else "" for key in figures), _result(row)]
            for row in rows
        ),
        numeric=figures.values(),
    )
    click.echo()
    for row in rows:
        if row["faults"]:
            click.echo(f"FAIL {row['operator']} {row['case']}: {'; '.join(row['faults'])}\n     {row['log']}")
    for row in report["models"]:
        model = f"{_MODELS[row['framework']]} for {row['soc']}, with {', '.join(row['operators'])}"
        faults = "; ".join(row["faults"])
        click.echo(f"FAIL {model}: {faults}\n     {row['log']}" if faults else f"ATC compiled {model}.")
    check_torch_npu.print_rows(report["torch_npu"])
    for advice in dict.fromkeys(advice for row in rows + report["models"] for advice in row["advice"]):
        click.echo(f"Hint: {advice}")
    compiled, ran = (sum(row[key] for row in rows) for key in ("compiled", "ran"))
    click.echo(
        f"tbe-ops {report['version']}, CANN {report['cann'] or 'of unknown version'}: "
        f"{compiled} of {len(rows)} cases compiled, in {report['seconds']:.0f} s."
    )
    if any(row["soc"] == report["npu"] for row in rows):
        accurate = sum(row["ran"] and row["passed"] for row in rows)
        click.echo(f"{ran} ran on the {report['npu']}, and {accurate} of those passed, measured against float64.")
    else:
        reason = f"this machine's NPU is an {report['npu']}" if report["npu"] else "`npu-smi info` shows no NPU"
        click.echo(f"Nothing was run, as {reason}: the results are untested.")
    if report["logs"]:
        click.echo(f"The package, inputs and logs are kept in {report['logs']}")


def _result(row: dict[str, Any]) -> str:
    if row["passed"]:
        return "ok" if row["ran"] else "compiled"
    return "FAIL: " + ("accuracy" if row["ran"] else "run" if row["compiled"] else "compile")
