"""`tbe-ops profile`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tbe_ops.cli.model_options import KernelCommands, format_tiles, pass_json_on
from tbe_ops.cli.output import OutputFile, json_option, print_json, print_table
from tbe_ops.core.files import check_outputs

if TYPE_CHECKING:
    from tbe_ops.emulator.cycles.profile import Profiler

_TIME = {"modelled_us": ("Time", "{:,.1f} µs")}
_CAUSES = {"bottleneck": ("Bottleneck", "{}"), "cores": ("Cores at work", "{}")}


@click.command()
@click.option("--timeline", metavar="FILE", type=OutputFile(), help="Draw the busiest core's pipes in this SVG file.")
@click.option("--trace", metavar="FILE", type=OutputFile(), help="Write its instructions as JSON for ui.perfetto.dev.")
@json_option
def _profile(profiler: "Profiler", timeline: Path | None, trace: Path | None, as_json: bool, **call: Any) -> None:
    from tbe_ops.emulator.cycles.timeline import write_picture, write_trace

    check_outputs([path for path in (timeline, trace) if path])
    report, timing = profiler.profile(**call)
    title = f"{report['operator']} {'×'.join(map(str, report['shape']))} on {report['soc']}, modelled"
    for path, write in ((timeline, write_picture), (trace, write_trace)):
        if path:
            write(timing, f"{title}: core {timing.block}", path.resolve())
    if as_json:
        print_json(report)
        return

    headlines = {**_TIME, **profiler.headlines, **_CAUSES}
    rows = [[label, style.format(report[key])] for key, (label, style) in headlines.items() if report.get(key)]
    rows += [["HBM traffic", _size(report["hbm_bytes"])], ["Workspace", _size(report["workspace_bytes"])]]
    print_table([title, ""], rows, numeric=[""])
    if "tiles" in report:
        click.echo(f"\n Tiles: {format_tiles(report['tiles'])}")
    tables = {
        ("Pipe or link", "Busy"): [[name, f"{share:.1%}"] for name, share in report["utilisation"].items()],
        ("Buffer", "Used", "Of"): [[name, *map(_size, use.values())] for name, use in report["buffers"].items()],
        ("Route", "Moved by one core"): [[route, _size(size)] for route, size in report["bytes_moved"].items()],
    }
    for columns, rows in tables.items():
        click.echo()
        print_table(columns, rows, numeric=columns[1:])
    click.echo("\nModelled, not measured on an NPU.")
    click.echo(f"Timeline: {timeline}" if timeline else "--timeline FILE.svg draws the pipes over time.")
    click.echo(f"Trace: {trace}" if trace else "--trace FILE.json writes a trace for ui.perfetto.dev.")


@click.group(cls=KernelCommands, template=_profile, summary=lambda profiler: profiler.summary)
@json_option
def profile(as_json: bool) -> None:
    """Time a kernel on the cycle model, without data.

    Every figure is modelled, not measured on an NPU. No timing is claimed for an operator that CANN schedules.
    """
    pass_json_on(as_json)


def _size(size: int) -> str:
    for unit, name in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size} B"
