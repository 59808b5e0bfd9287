"""`tbe-ops bench`."""

from typing import Any

import click

from tbe_ops.bench.cases import SUITES, select
from tbe_ops.bench.frameworks import suite as frameworks
from tbe_ops.bench.frameworks import training
from tbe_ops.bench.peers import PEERS
from tbe_ops.cli.output import FAILED, json_option, print_json, print_table, progress
from tbe_ops.core.errors import ArgumentError

_VERDICTS = {True: "met", False: "missed", None: "not judged"}
_IN_FRAMEWORKS = {module.SUITE: module for module in (frameworks, training)}


@click.command()
@click.argument("operators", metavar="[OPERATOR]...", nargs=-1)
@click.option(
    "--suite",
    type=click.Choice([*SUITES, *_IN_FRAMEWORKS]),
    default="core",
    show_default=True,
    help="general: bf16, other widths, residual forms, transposed weights, NC1HWC0 and FRACTAL_NZ. "
    "gated: the gated activation and its product. "
    "packed: products with a packed weight. "
    "frameworks: inside PyTorch, TensorFlow and MindSpore, and whole models (the OPERATOR patch). "
    "training: forward and backward in PyTorch, whole models, and the memory that they keep.",
)
@click.option(
    "--case",
    "patterns",
    metavar="TEXT",
    multiple=True,
    help="Only cases whose names contain this, such as 128x768 or '2048*fp16'. May be repeated.",
)
@click.option(
    "--peer",
    "peers",
    type=click.Choice([*PEERS, "none"]),
    multiple=True,
    default=list(PEERS),
    help="Only this peer. May be repeated.",
)
@click.option("--rounds", type=click.IntRange(min=1), default=7, show_default=True, help="Turns for each contender.")
@click.option("--list", "list_only", is_flag=True, help="Print the names of the cases and run nothing.")
@json_option
def bench(
    operators: tuple[str, ...],
    suite: str,
    patterns: tuple[str, ...],
    peers: tuple[str, ...],
    rounds: int,
    list_only: bool,
    as_json: bool,
) -> None:
    """Time the operators against PyTorch and ONNX Runtime, or inside the frameworks.

    Each contender runs on the CPU with TBE_OPS_THREADS threads, allocates its result, and is checked against float64
    first. A peer is timed in its fastest formulation, with its weights widened or repacked beforehand.
    A wrong result of ours gives exit status 1; a missed target does not.
    """
    in_frameworks = _IN_FRAMEWORKS.get(suite)
    if in_frameworks and peers != tuple(PEERS):
        advice = "; pick a framework with --case, as in --case torch" * (suite == frameworks.SUITE)
        raise ArgumentError(f"--peer does not go with --suite {suite}{advice}")
    cases: list[Any] = (
        in_frameworks.select(operators, patterns) if in_frameworks else select(suite, operators, patterns)
    )
    if list_only:
        names = [case.name for case in cases]
        if as_json:
            print_json({"cases": names})
        else:
            click.echo("\n".join(names))
        return

    from tbe_ops.bench.report import run

    with progress(len(cases)) as start:
        if in_frameworks:
            report = in_frameworks.run(cases, rounds, start)
        else:
            report = run(suite, cases, [name for name in PEERS if name in peers], rounds, start)
    if as_json:
        print_json(report)
    elif suite == training.SUITE:
        _print_training(report["cases"])
        _print_groups(report)
        _print_notes(report)
    elif in_frameworks:
        _print_frameworks(report["cases"])
        _print_notes(report)
    else:
        _print_cases(report)
        _print_groups(report)
        _print_notes(report)
    if not report["correct"]:
        raise click.exceptions.Exit(FAILED)


def _print_cases(report: dict[str, Any]) -> None:
    from tbe_ops.bench.measure import OURS, OURS_IN_ND

    cases = report["cases"]
    contenders = [OURS, *(name for name in (*PEERS, OURS_IN_ND) if any(name in case["timings"] for case in cases))]

    def row(case: dict[str, Any]) -> list[str]:
        return [
            *_name_and_times(case, contenders),
            f"{_time(case['limit_us'])} {case['limited_by']:4}",
            _ratio(case["ratio"]),
        ]

    figures = [*contenders, "Limit", "Ratio"]
    print_table(["Case", *figures], map(row, cases), title="Microseconds per call", numeric=figures)
    click.echo()


def _print_frameworks(cases: list[dict[str, Any]]) -> None:
    if calls := [case for case in cases if case["operator"] != frameworks.ModelCase.operator]:
        contenders = [frameworks.DIRECT, frameworks.IN_GRAPH, frameworks.STOCK]
        figures = [*contenders, "Ratio", "Overhead", "Target"]
        rows = (
            [
                *_name_and_times(case, contenders),
                *(_ratio(case[key]) for key in ("ratio", "overhead", "target_overhead")),
                _VERDICTS[case["met"]] if case["target_overhead"] else "",
            ]
            for case in calls
        )
        print_table(["Case", *figures, "Result"], rows, title="Microseconds per call", numeric=figures)
        click.echo("\nOverhead: our median in the graph over that of our direct call.\n")
    if models := [case for case in cases if case not in calls]:
        contenders = [frameworks.STOCK, frameworks.PATCHED]
        figures = [*contenders, "Ratio"]
        rows = ([*_name_and_times(case, contenders), _ratio(case["ratio"])] for case in models)
        print_table(["Model", *figures], rows, title="Microseconds per pass or training step", numeric=figures)
        click.echo()


def _print_training(cases: list[dict[str, Any]]) -> None:
    contenders = [training.OURS, training.EAGER, training.COMPILED]
    if timed := [case for case in cases if "bytes" not in case]:
        figures = [*contenders, "Ratio", "95% interval"]
        rows = (
            [
                *_name_and_times(case, contenders),
                _ratio(case["ratio"]),
                " to ".join(map(_ratio, case["interval"] or [])),
            ]
            for case in timed
        )
        print_table(["Case", *figures], rows, title="Microseconds per call, pass or training step", numeric=figures)
        click.echo()
    if weighed := [case for case in cases if "bytes" in case]:
        figures = [*contenders[:2], "Ratio"]
        rows = (
            [case["name"], *(f"{case['bytes'][name] / 2**20:,.1f}" for name in contenders[:2]), _ratio(case["ratio"])]
            for case in weighed
        )
        print_table(["Model", *figures], rows, title="MiB kept for the backward pass", numeric=figures)
        click.echo()


def _name_and_times(case: dict[str, Any], contenders: list[str]) -> list[str]:
    timings = case["timings"]
    times = [_time(timings[name]["median_us"]) if name in timings else "-" for name in contenders]
    return [case["name"] + " *" * case["disturbed"], *times]


def _print_groups(report: dict[str, Any]) -> None:
    groups = report["groups"]
    figures = {"mean": "Geo. mean", "target_mean": "Target", "minimum": "Minimum", "target_minimum": "Target"}
    print_table(
        ["Group", "Cases", *figures.values(), "Result"],
        (
            [group["name"], str(group["cases"]), *(_ratio(group[key]) for key in figures), _VERDICTS[group["met"]]]
            for group in groups
        ),
        numeric=["Cases", *figures.values()],
    )
    click.echo()
    if any(group["met"] is None for group in groups):
        click.echo("A group is judged only if all its cases ran, undisturbed, against every peer.")
    if any(group["against_peak"] for group in groups):
        click.echo("In a group that is held against the peak, the ratio is the share of the peak FMA rate.")
    if peak := report.get("peak_fma_gflops"):
        click.echo(
            f"Limit: a copy that moves as many bytes, or the product at the peak fp32 FMA rate of {peak:.0f} GFLOPS."
        )


def _print_notes(report: dict[str, Any]) -> None:
    cpu = report["cpu"]
    versions = "".join(f", {name} {version}" for name, version in report["peers"].items())
    click.echo(f"Measured on {cpu['name']} ({cpu['features']}): tbe-ops {report['version']}{versions}.")
    click.echo(f"Threads: {cpu['threads']}. Rounds: {report['rounds']}. Ratio: the fastest rival's time over ours.")
    if any(case["disturbed"] for case in report["cases"]):
        click.echo("* Threads had to wait for a core, so these times mislead. Run again on an idle machine.")
    for name, command in report["missing_peers"].items():
        click.echo(f"{name} is not installed: {command}")
    for case in report["cases"]:
        for name, faults in case["faults"].items():
            for fault in faults:
                click.echo(f"Not timed: {case['name']}, {name}, {fault}")


def _time(microseconds: float) -> str:
    return f"{microseconds:,.{1 if microseconds < 1000 else 0}f}"


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}×"
