"""`tbe-ops convert`."""

import itertools
import os
import shlex
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from tbe_ops.cli.fuse import print_report
from tbe_ops.cli.fusion_options import as_arguments, fusion_options
from tbe_ops.cli.output import FAILED, OutputFile, json_option, print_json, progress
from tbe_ops.core.chips import Chip, find_chip
from tbe_ops.core.declarations import packaged_declarations
from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.files import writable
from tbe_ops.core.input_shapes import compiled_shapes, complete_shapes
from tbe_ops.deploy import atc
from tbe_ops.deploy.install import check_installed
from tbe_ops.deploy.plain_paths import ATC_PATH_RULE, atc_reads, atc_writes, plain_temporary_folder
from tbe_ops.deploy.toolkit import find_tool, find_toolkit
from tbe_ops.fusion import fuse_with
from tbe_ops.fusion.model_files import is_keras_file, is_part_of, saved_model_folder
from tbe_ops.fusion.options import Options
from tbe_ops.fusion.report import AlreadyFusedError, Report

_SUFFIXES = {"onnx": ".onnx", "tensorflow": ".pb"}


@click.command()
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.argument("extra", metavar="[-- ATC_OPTION...]", nargs=-1)
@click.option("-o", "--output", required=True, type=OutputFile(), help="The .om to write.")
@click.option("--soc", metavar="CHIP", required=True, help="The chip to compile for, such as Ascend310P3.")
@fusion_options
@click.option("--dry-run", is_flag=True, help="Print the commands and write nothing. Needs no CANN.")
@json_option
def convert(
    model: Path, extra: tuple[str, ...], output: Path, soc: str, dry_run: bool, as_json: bool, **settings: Any
) -> None:
    """Fuse an ONNX or TensorFlow model, and compile it with ATC.

    Options after -- go to ATC as they are. An existing output is replaced only on success.
    """
    chip, given, dynamic_dims = find_chip(soc), settings.pop("input_shape"), settings["dynamic_dims"]
    atc.check_extra(extra)
    is_rounded, exempt = atc.matmul_rounding(extra)
    fusing = Options(
        soc=chip.name,
        dtype="float16" if is_rounded else None,
        keep_dtype=exempt if is_rounded else (),
        input_shape=atc.with_gears(given, extra),
        roundings=atc.roundings(extra),
        progress=progress,
        **settings,
    )
    if output.name and output.suffix != ".om":
        output = output.with_name(f"{output.name}.om")
    target = writable(output)
    if is_part_of(target, model):
        raise ArgumentError(f"{output} is the model itself; name another output")
    tool = "atc" if dry_run else str(find_tool(find_toolkit(), "atc"))

    # If ATC can work beside the output, its results need only be renamed.
    beside = target.parent.resolve()
    parent = beside if atc_writes(beside) and not dry_run else plain_temporary_folder()
    with tempfile.TemporaryDirectory(prefix=".tbe-ops-", dir=parent) as folder:
        suffix = model.suffix if model.suffix in _SUFFIXES.values() else ""
        atc_input, draft = Path(folder, f"fused{suffix}"), Path(folder, "compiled.om")
        fused = None
        try:
            report = fuse_with(model, atc_input, fusing)
        except AlreadyFusedError as error:  # by `tbe-ops fuse`, or exported from our layers
            report, fused = error.report, error.fused
        if report.verification and not report.verification.passed:
            _print(report, as_json=as_json, dry_run=dry_run)
            if as_json:
                print_json({"output": None, **report.to_json()})
            raise click.exceptions.Exit(FAILED)
        options = [*atc.shape_options(report.inputs, given, dynamic_dims), *atc.precision_options(extra), *extra]
        compiled = compiled_shapes(complete_shapes(report.inputs, given), dynamic_dims)
        is_open = any(-1 in shape for shape in compiled[0].values())
        fuse_options = ["--for", "atc", *as_arguments(fusing)]
        if fused:
            if fusing.verify:
                report.warnings.append("nothing more was fused, so there was nothing to verify")
            is_changed = is_open and (fused.choose_forms(chip.name) or fused.loses_sizes())
            if is_changed or saved_model_folder(model) or is_keras_file(model):
                fuse_options = ["--keep-fused", *as_arguments(replace(fusing, verify=False, inputs=None))]
                fused.save_with_sizes(atc_input)
            elif atc_reads(model):
                fuse_options, atc_input = [], model
            else:
                raise ArgumentError(f"{ATC_PATH_RULE}, so it cannot read {model.resolve()}; move or rename it")
        if report.fused and not dry_run:
            report.warnings += check_installed(chip, _needed_types(report))
        _print(report, as_json=as_json, dry_run=dry_run)
        if dry_run:
            command, lines = _script(model, fuse_options, report.framework, output, chip, options, is_open=is_open)
        else:
            command = atc.model_command(tool, atc_input, report.framework, draft, chip, options)
            click.echo(f"Running {shlex.join(command)}", err=True)
            atc.compile_model(command, draft, target)
            lines = [f"Wrote {output}"]

    if as_json:
        written = None if dry_run else output
        result = {"output": written, **report.to_json(), "command": command}
        print_json(result | ({"script": lines} if dry_run else {}))
    else:
        click.echo("\n".join(lines))


def _print(report: Report, *, as_json: bool, dry_run: bool) -> None:
    if not as_json:
        with redirect_stdout(sys.stderr if dry_run else sys.stdout):  # so that the commands can be piped
            print_report(report)


def _needed_types(report: Report) -> list[str]:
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
