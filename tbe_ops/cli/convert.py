"""`tbe-ops convert`."""

import itertools
import os
import shlex
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import click

from tbe_ops.cli.output import json_option, print_json
from tbe_ops.core.chips import Chip, find_chip
from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.files import writable
from tbe_ops.deploy import atc
from tbe_ops.deploy.plain_paths import ATC_PATH_RULE, atc_reads, atc_writes, plain_temporary_folder

_SUFFIXES = {"onnx": ".onnx", "tensorflow": ".pb"}


@click.command()
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("extra", metavar="[-- ATC_OPTION...]", nargs=-1)
@click.option(
    "-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The .om to write."
)
@click.option("--soc", metavar="CHIP", required=True, help="The chip to compile for, such as Ascend310P3.")
@click.option(
    "--input-shape",
    "shapes",
    metavar="NAME:SIZES",
    multiple=True,
    help="Such as ids:1,128. A size may stay open, as -1 or a range 1~8. Repeatable. [default: the model's]",
)
@click.option("--dynamic-dims", metavar="CHOICES", help="Values for the sizes that are -1, such as '1,128;8,512'.")
@click.option("--dry-run", is_flag=True, help="Print the commands and write nothing. Needs no CANN.")
@json_option
def convert(
    model: Path,
    extra: tuple[str, ...],
    output: Path,
    soc: str,
    shapes: tuple[str, ...],
    dynamic_dims: str | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Fuse an ONNX model or a frozen GraphDef, and compile it with ATC.

    Options after -- go to ATC as they are. An existing output is replaced only on success.
    """
    from tbe_ops.cli.fuse import print_report
    from tbe_ops.deploy.install import check_installed
    from tbe_ops.deploy.toolkit import find_tool, find_toolkit
    from tbe_ops.fusion import fuse
    from tbe_ops.fusion.fused_nodes import check_fused_nodes
    from tbe_ops.fusion.report import AlreadyFusedError

    chip, given = find_chip(soc), atc.parse_shapes(shapes)
    atc.check_extra(extra)
    if output.name and output.suffix != ".om":
        output = output.with_name(f"{output.name}.om")
    target = writable(output)
    if target.exists() and target.samefile(model):
        raise ArgumentError(f"{output} is the model itself; name another output")
    tool = "atc" if dry_run else str(find_tool(find_toolkit(), "atc"))

    # If ATC can work beside the output, its results need only be renamed.
    beside = target.parent.resolve()
    parent = beside if atc_writes(beside) and not dry_run else plain_temporary_folder()
    with tempfile.TemporaryDirectory(prefix=".tbe-ops-", dir=parent) as folder:
        suffix = model.suffix if model.suffix in _SUFFIXES.values() else ""
        atc_input, draft = Path(folder, f"fused{suffix}"), Path(folder, "compiled.om")
        try:
            report = fuse(model, atc_input, target="atc", soc=chip.name)
        except AlreadyFusedError as error:  # by `tbe-ops fuse`, or exported from our layers
            error.report.warnings += check_fused_nodes(model, error.nodes, chip, atc.roundable_dtypes(extra))
            if not atc_reads(model):
                raise ArgumentError(
                    f"{ATC_PATH_RULE}, so it cannot read {model.resolve()}; move or rename it"
                ) from None
            report, atc_input = error.report, model
        options = [*atc.shape_options(report.inputs, given, dynamic_dims), *atc.precision_options(extra), *extra]
        if not as_json:
            with redirect_stdout(sys.stderr if dry_run else sys.stdout):  # so that the commands can be piped
                print_report(report)
        if dry_run:
            command, lines = _script(model, atc_input is not model, report.framework, output, chip, options)
        else:
            if report.fused:
                check_installed(chip, list(report.fused))
            command = atc.model_command(tool, atc_input, report.framework, draft, chip, options)
            click.echo(f"Running {shlex.join(command)}", err=True)
            atc.compile_model(command, draft, target)
            lines = [f"Wrote {output}"]

    if as_json:
        written = None if dry_run else output
        print_json({"output": written, "fused": report.fused, "warnings": report.warnings, "command": command})
    else:
        click.echo("\n".join(lines))


def _script(
    model: Path, needs_fusing: bool, framework: str, output: Path, chip: Chip, options: Sequence[str]
) -> tuple[list[str], list[str]]:
    """ATC's command, and all the lines that do the conversion in a shell."""
    suffix = _SUFFIXES[framework]
    names = (output.with_suffix(f".fused{number if number > 1 else ''}{suffix}") for number in itertools.count(1))
    fused, draft = next(name for name in names if not os.path.lexists(name)), output
    before, after = [], []
    if not atc_writes(output.with_suffix("")) or (needs_fusing and not atc_reads(fused)):
        folder = plain_temporary_folder() / f"tbe-ops-{os.urandom(6).hex()}"
        fused, draft = folder / f"fused{suffix}", folder / "out/compiled.om"
        before = [f"mkdir -m 700 {folder} {draft.parent}"]
        after = [
            f"find {draft.parent} -name 'compiled*.om' ! -name '*_original*' -exec mv {{}} {_word(output)} ';'",
            f"cp -R {draft.parent}/. {_word(output.parent)} && rm -r {folder}",
        ]
    if needs_fusing:
        before.append(f"tbe-ops fuse {_word(model)} -o {_word(fused)} --for atc --soc {chip.name}")
    command = atc.model_command("atc", fused if needs_fusing else model, framework, draft, chip, options)
    return command, [*before, shlex.join(command), *after]


def _word(path: Path) -> str:
    """As a shell's word that no program takes for an option."""
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
