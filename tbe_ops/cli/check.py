"""`tbe-ops check`."""

import time
from dataclasses import asdict
from typing import Any

import click

from tbe_ops.cli.output import FAILED, json_option, print_json, print_table, progress
from tbe_ops.core.chips import ONE_CHIP_PER_CORE, find_chip
from tbe_ops.core.errors import ArgumentError

_CLAIMS = {"cpu": "measured on the CPU", "sim": "simulated, not run on an NPU,"}
_FIGURES = {"mean_relative": "Mean rel.", "mean_limit": "Limit", "max_relative": "Max rel.", "max_absolute": "Max abs."}


@click.command()
@click.argument("names", metavar="[OPERATOR]...", nargs=-1)
@click.option("--backend", type=click.Choice([*_CLAIMS, "npu"]), default="cpu", show_default=True)
@click.option(
    "--soc",
    "socs",
    metavar="CHIP",
    multiple=True,
    help="A chip to simulate or compile for; repeatable. "
    "[default: sim: one for each kind of core; npu: this machine's, or Ascend910B1]",
)
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=click.IntRange(1, 10**6),
    default=1200,
    show_default=True,
    help="For the npu backend: how long each run of a tool, such as atc, may take.",
)
@json_option
def check(names: tuple[str, ...], backend: str, socs: tuple[str, ...], timeout: int, as_json: bool) -> None:
    """Compile the operators and compare them with float64.

    The mean relative error must be below Huawei's limit for the dtype, and the maximum below ten times that.

    The npu backend needs CANN, and changes nothing in it. It compiles every case, and runs them if there is an NPU.
    """
    if backend == "npu":
        from tbe_ops.cli.check_npu import check_on_cann

        passed = check_on_cann(names, [find_chip(soc) for soc in socs], as_json, timeout)
        raise click.exceptions.Exit(0 if passed else FAILED)

    if socs and backend == "cpu":
        raise ArgumentError("--soc needs --backend sim or --backend npu; the cpu backend checks no chip")

    from tbe_ops.operators.judging import judge, plan

    started = time.perf_counter()
    chips = [find_chip(soc) for soc in socs] or list(ONE_CHIP_PER_CORE)
    steps = [(chip, *step) for chip in (chips if backend == "sim" else [None]) for step in plan(names, chip)]
    if not steps:
        raise ArgumentError(f"{' and '.join(socs)} cannot run {' or '.join(names)}")
    results: list[dict[str, Any]] = []
    with progress(len(steps)) as start:
        for chip, operator, case in steps:
            label, target = (f"{chip.name} {case.label}", {"soc": chip.name}) if chip else (case.label, {})
            start(f"{operator.name} {label}")
            accuracy = judge(operator, case.arguments, operator.function(**case.arguments, backend=backend, **target))
            results.append({"operator": operator.name, "case": label, **target, "passed": not accuracy.faults})
            results[-1].update(asdict(accuracy))
    seconds = time.perf_counter() - started

    passed = all(result["passed"] for result in results)
    if as_json:
        print_json({"passed": passed, "backend": backend, "seconds": round(seconds, 2), "cases": results})
    else:
        _print_report(results, seconds, _CLAIMS[backend])
    if not passed:
        raise click.exceptions.Exit(FAILED)


def _print_report(results: list[dict[str, Any]], seconds: float, claim: str) -> None:
    print_table(
        ["Operator", "Case", *_FIGURES.values(), "Result"],
        (
            [row["operator"], row["case"], *(f"{row[key]:.1e}" for key in _FIGURES), "ok" if row["passed"] else "FAIL"]
            for row in results
        ),
        numeric=_FIGURES.values(),
    )
    click.echo()
    for row in results:
        for fault in row["faults"]:
            click.echo(f"FAIL {row['operator']} {row['case']}: {fault}")
    count = sum(row["passed"] for row in results)
    click.echo(f"{count} of {len(results)} cases passed in {seconds:.1f} s, {claim} against float64.")
