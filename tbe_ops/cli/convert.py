"""`tbe-ops convert`."""

import itertools
import os
import shlex
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tbe_ops.cli.output import OutputFile, json_option, print_json
from tbe_ops.core.chips import Chip, find_chip
from tbe_ops.core.declarations import packaged_declarations
from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.files import writable
from tbe_ops.core.input_shapes import compiled_shapes, complete_shapes, parse_shapes
from tbe_ops.deploy import atc
from tbe_ops.deploy.plain_paths import ATC_PATH_RULE, atc_reads, atc_writes, plain_temporary_folder

if TYPE_CHECKING:
    from tbe_ops.fusion import Report

_SUFFIXES = {"onnx": ".onnx", "tensorflow": ".pb"}


@click.command()
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("extra", metavar="[-- ATC_OPTION...]", nargs=-1)
@click.option("-o", "--output", required=True, type=OutputFile(), help="The .om to write.")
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

    chip, given = find_chip(soc), parse_shapes(shapes)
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
        fused, fuse_options = None, ["--for", "atc", "--soc", chip.name]
        try:
            report = fuse(model, atc_input, target="atc", soc=chip.name)
        except AlreadyFusedError as error:  # by `tbe-ops fuse`, or exported from our layers
            report, fused = error.report, error.fused
        options = [*atc.shape_options(report.inputs, given, dynamic_dims), *atc.precision_options(extra), *extra]
        compiled = compiled_shapes(complete_shapes(report.inputs, given), dynamic_dims)
        is_open = any(-1 in shape for shape in compiled[0].values())
        if fused:
            nodes = [node for each in compiled for node in fused.nodes(each)]
            report.warnings += check_fused_nodes(model, nodes, chip, atc.roundings(extra))
            has_forms = is_open and fused.choose_forms(chip.name)
            if has_forms or (is_open and fused.loses_sizes()):
                fuse_options = ["--keep-fused", *["--soc", chip.name] * has_forms]
                fused.save_with_sizes(atc_input)
            elif atc_reads(model):
                fuse_options, atc_input = [], model
            else:
                raise ArgumentError(f"{ATC_PATH_RULE}, so it cannot read {model.resolve()}; move or rename it")
        if report.fused and not dry_run:
            report.warnings += check_installed(chip, _needed_types(report))
        if not as_json:
            with redirect_stdout(sys.stderr if dry_run else sys.stdout):  # so that the commands can be piped
                print_report(report)
        if dry_run:
            command, lines = _script(model, fuse_options, report.framework, output, chip, options, is_open=is_open)
        else:
            command = atc.model_command(tool, atc_input, report.framework, draft, chip, options)
            click.echo(f"Running {shlex.join(command)}", err=True)
            atc.compile_model(command, draft, target)
            lines = [f"Wrote {output}"]

    if as_json:
        written = None if dry_run else output
        result = {"output": written, "fused": report.fused, "warnings": report.warnings, "command": command}
        print_json(result | ({"script": lines} if dry_run else {}))
    else:
        click.echo("\n".join(lines))


def _needed_types(report: "Report") -> list[str]:
    """A report names operators. In a model with open sizes, a node may be the chip's form of one."""
    is_open = any(shape is None or -1 in shape for shape in report.inputs.values())
    declared = packaged_declarations().values()
    names = {each.name for each in declared if each.op_type in report.fused}
    return [*report.fused, *(each.op_type for each in declared if is_open and names.intersection(each.form_of))]


def _script(
    model: Path,
    fuse_options: Sequence[str],
    framework: str,
    output: Path,
    chip: Chip,
    options: Sequence[str],
    *,
    is_open: bool,
) -> tuple[list[str], list[str]]:
    """ATC's command, and all the lines that do the conversion in a shell. Without `fuse_options`, ATC gets `model`."""
    suffix = _SUFFIXES[framework]
    names = (output.with_suffix(f".fused{number if number > 1 else ''}{suffix}") for number in itertools.count(1))
    atc_input, draft = next(name for name in names if not os.path.lexists(name)) if fuse_options else model, output
    before, after = [], []
    # With open shapes, ATC adds the host to the name. The results are moved as by `atc.compile_model`.
    if is_open or not atc_writes(output.with_suffix("")) or not atc_reads(atc_input):
        folder = plain_temporary_folder() / f"tbe-ops-{os.urandom(6).hex()}"
        draft, stem = folder / "out/compiled.om", folder / "out/compiled"
        atc_input = atc_input if atc_reads(atc_input) else folder / f"fused{suffix}"
        before = [f"mkdir -m 700 {folder} {draft.parent}"]
        renamed = f'{_word(output.with_suffix(""))}"${{file#{stem}}}"'
        after = [
            f"find {draft.parent} -name 'compiled*.om' ! -name '*_original*' -exec mv {{}} {folder}/model.om ';'",
            f'for file in {stem}*; do [ ! -e "$file" ] || mv "$file" {renamed}; done',
            f"cp -R {draft.parent}/. {_word(output.parent)}",
            f"mv {folder}/model.om {_word(output)}",
            f"rm -r {folder}",
        ]
    if fuse_options:
        before.append(f"tbe-ops fuse {_word(model)} -o {_word(atc_input)} {shlex.join(fuse_options)}")
    command = atc.model_command("atc", atc_input, framework, draft, chip, options)
    return command, [*before, shlex.join(command), *after]


def _word(path: Path) -> str:
    """As a shell's word that no program takes for an option."""
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
