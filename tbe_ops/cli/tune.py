"""`tbe-ops tune`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tbe_ops.cli.model_options import KernelCommands, format_tiles, pass_json_on
from tbe_ops.cli.output import OutputFile, json_option, print_json, print_table
from tbe_ops.core.files import writable

if TYPE_CHECKING:
    from tbe_ops.emulator.cycles.profile import Profiler


@click.command()
@click.option(
    "-o", "--output", metavar="FILE", type=OutputFile(), help="Add the result to this tuning file, for TBE_OPS_TUNING."
)
@json_option
def _tune(profiler: "Profiler", output: Path | None, as_json: bool, **call: Any) -> None:
    from tbe_ops.emulator.cycles import tuning_file
    from tbe_ops.emulator.cycles.search import search

    def log(tiles: Any, microseconds: float) -> None:
        click.echo(f"roughly {microseconds:,.0f} µs: {format_tiles(tiles._asdict())}", err=True)

    if output:
        tuning_file.read(writable(output))  # a file that cannot be added to is refused before the search
    assert profiler.tilings
    with profiler.tilings(**call) as space:
        result = search(space, log)
    tiles, default = result.tiles._asdict(), result.default_tiles._asdict()
    if output:
        tuning_file.merge(output, result.key, tiles)
    if as_json:
        best = {"key": result.key, "basis": "modelled", "tiles": tiles, "modelled_us": result.microseconds}
        rest = {"default_tiles": default, "default_us": result.default_us}
        print_json({**best, **rest, "tried": result.tried, "fitting": result.fitting, "output": output})
        return
    rows = [("Default", default, result.default_us), ("Best", tiles, result.microseconds)]
    print_table(
        ["", "Tiles", "Modelled µs"],
        ([label, format_tiles(choice), f"{time:,.1f}"] for label, choice, time in rows),
        title=result.key,
        numeric=["Modelled µs"],
    )
    click.echo(f"\nTried {result.tried} of the {result.fitting} tilings that fit. Modelled, not measured on an NPU.")
    if output:
        click.echo(f"To build with the best: export TBE_OPS_TUNING={shlex.quote(str(output.resolve()))}")
    else:
        click.echo("-o FILE saves the best for builds.")


@click.group(cls=KernelCommands, template=_tune, summary=lambda profiler: profiler.tuning_summary)
@json_option
def tune(as_json: bool) -> None:
    """Search a kernel's tilings on the cycle model."""
    pass_json_on(as_json)
