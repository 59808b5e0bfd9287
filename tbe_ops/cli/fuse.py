"""`tbe-ops fuse`."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import click

from tbe_ops import fusion as graph
from tbe_ops.cli.fusion_options import fusion_options
from tbe_ops.cli.output import FAILED, OutputFile, json_option, print_json, print_table, progress
from tbe_ops.core.chips import find_chip
from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.files import writable
from tbe_ops.fusion.options import DTYPES, Options
from tbe_ops.fusion.report import AlreadyFusedError, Estimate


@click.command()
@click.argument("model", type=click.Path(path_type=Path))
@click.option("-o", "--output", required=True, type=OutputFile(), help="Where to write the fused model.")
@click.option(
    "--for", "target", type=click.Choice(graph.TARGETS), default="atc", show_default=True, help="What will read it."
)
@click.option("--soc", metavar="CHIP", help="Fuse only what this chip can run, in its fastest form.")
@click.option("--dtype", type=click.Choice(DTYPES), help="Run a float32 model's fused products in this dtype.")
@click.option("--keep-dtype", metavar="NODE", multiple=True, help="A node that --dtype is not for. Repeatable.")
@fusion_options
@click.option(
    "--keep-fused",
    is_flag=True,
    help="Also accept a model with nothing left to fuse: state the sizes that ATC would lose, and take --soc's forms.",
)
@json_option
def fuse(model: Path, output: Path, soc: str | None, keep_fused: bool, as_json: bool, **settings: Any) -> None:
    """Put the fused operators into an ONNX model, a .keras file, a SavedModel or a frozen GraphDef."""
    options = Options(soc=None if soc is None else find_chip(soc).name, progress=progress, **settings)
    if keep_fused and (options.verify or options.target != "atc"):
        raise ArgumentError("--keep-fused goes only with --for atc, and not with --verify")
    try:
        report = graph.fuse_with(model, output, options)
    except AlreadyFusedError as error:
        if not keep_fused:
            raise
        report = error.report
        if soc:
            error.fused.choose_forms(soc)
        error.fused.save_with_sizes(writable(output))
    passed = report.verification is None or report.verification.passed
    if as_json:
        print_json({"output": output if passed else None, **report.to_json()})
    else:
        print_report(report)
        click.echo(f"Wrote {output}." if passed else f"{output} was not written.")
    if not passed:
        raise click.exceptions.Exit(FAILED)


def print_report(report: graph.Report) -> None:
    if report.fused:
        print_table(["Operator", "Nodes"], ([name, str(n)] for name, n in report.fused.items()), numeric=["Nodes"])
        click.echo(f"\nFused {', '.join(f'{count} {kind}' for kind, count in report.totals.items())}.")
    else:
        click.echo("Nothing was fused.")
    _print_estimates(report.modelled)
    places = defaultdict(list)
    for node, operator, reason in report.near_misses:
        places[operator, reason].append(node)
    for (operator, reason), nodes in places.items():
        others = f" and {len(nodes) - 1} more" if len(nodes) > 1 else ""
        click.echo(f"No {operator} at {nodes[0]}{others}: {reason}")
    for warning in report.warnings:
        click.echo(f"Warning: {warning}", err=True)
    if verification := report.verification:
        name, error = max(verification.errors.items(), key=lambda item: item[1])
        click.echo(
            f"{'Verified' if verification.passed else 'Verification FAILED'} on the CPU: output {name} differs most, "
            f"by {error:.1e} of its largest value (limit {verification.tolerance:.0e})."
        )
        for name, reason in verification.unchecked.items():
            click.echo(f"Not verified: {name} {reason}.")


def _print_estimates(modelled: dict[str, Estimate]) -> None:
    def microseconds(time: float | None) -> str:
        return "–" if time is None else f"{time:,.1f}"

    if any(each.after_us for each in modelled.values()):
        columns = ["Modelled, not measured", "Before, µs", "After, µs"]
        rows = ([kind, microseconds(each.before_us), microseconds(each.after_us)] for kind, each in modelled.items())
        click.echo()
        print_table(columns, rows, numeric=columns[1:])
        click.echo()
    kinds = defaultdict(list)
    for kind, estimate in modelled.items():
        for note in estimate.notes:
            kinds[note].append(kind)
    for note, named in kinds.items():
        click.echo(f"{', '.join(named)}: {note}.")
