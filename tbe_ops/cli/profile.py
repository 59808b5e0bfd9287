"""`tbe-ops profile`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tbe_ops.cli.model_options import KernelCommands, format_tiles, parse_sizes, pass_json_on
from tbe_ops.cli.output import OutputFile, json_option, print_json, print_table, progress
from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.files import check_outputs

if TYPE_CHECKING:
    from tbe_ops.emulator.cycles.profile import Profiler

_TIME = {"modelled_us": ("Time", "{:,.1f} µs")}
_CAUSES = {"bottleneck": ("Bottleneck", "{}"), "cores": ("Cores at work", "{}")}
_MAX_LENGTHS = 32  # each may take as long as a profile of its own


def _parse_lengths(ctx: click.Context, param: click.Parameter, text: str | None) -> list[int]:
    if text is None:
        return []
    lengths = sorted(set(parse_sizes(text, text.split(","), "a list of lengths such as 1,32,512")))
    if not 2 <= len(lengths) <= _MAX_LENGTHS:
        raise click.BadParameter(f"give from 2 to {_MAX_LENGTHS} different lengths, not {len(lengths)}")
    return lengths


@click.command()
@click.option("--timeline", metavar="FILE", type=OutputFile(), help="Draw the busiest core's pipes in this SVG file.")
@click.option("--trace", metavar="FILE", type=OutputFile(), help="Write its instructions as JSON for ui.perfetto.dev.")
@click.option(
    "--lengths",
    metavar="L,L,...",
    callback=_parse_lengths,
    help="Time each of these in place of the shape's length: S, or else its first size.",
)
@click.option("--curve", metavar="FILE", type=OutputFile(), help="Draw time against --lengths in this SVG file.")
@json_option
def _profile(
    profiler: "Profiler", timeline: Path | None, trace: Path | None, lengths: list[int], curve: Path | None, **call: Any
) -> None:
    if lengths and (timeline or trace):
        raise click.UsageError("--timeline and --trace show one launch, so they do not go with --lengths")
    if curve and not lengths:
        raise click.UsageError("--curve needs --lengths, as in --lengths 1,32,512,2048")
    check_outputs([path for path in (timeline, trace, curve) if path])
    if lengths:
        _over_lengths(profiler, lengths, curve, **call)
    else:
        _one_launch(profiler, timeline, trace, **call)


def _over_lengths(
    profiler: "Profiler", lengths: list[int], picture: Path | None, as_json: bool, shape: tuple[int, ...], **call: Any
) -> None:
    from tbe_ops.emulator.cycles.curve import curve_of, write_curve

    axes = profiler.axes.split(",")
    place = axes.index("S") if "S" in axes else 0
    axis, before, after = axes[place], shape[:place], shape[place + 1 :]
    reports: list[dict[str, Any]] = []
    with progress(len(lengths)) as start:
        for length in reversed(lengths):  # one that is past a limit is refused before the others take their time
            start(f"{axis} = {length}")
            try:
                reports.insert(0, profiler.profile(shape=(*before, length, *after), **call).report)
            except ArgumentError as error:
                raise ArgumentError(f"at {axis} = {length}: {error}") from None
    curve, common = curve_of(axis, lengths, reports), {key: reports[0][key] for key in ("operator", "soc", "basis")}
    title = f"{common['operator']} {'×'.join(map(str, (*before, axis, *after)))} on {common['soc']}, modelled"
    if picture:
        write_curve(curve, title, picture.resolve())
    if as_json:
        print_json({**common, "axis": axis, "lengths": lengths, "profiles": reports})
        return

    columns = {axis: [f"{length:,}" for length in lengths]}
    columns |= {line.label: [f"{time:,.1f} µs" for time in line.times] for line in curve.lines[:2]}
    columns |= {"Ratio": [f"{ratio:.2f}" for ratio in curve.ratios]} if curve.ratios else {}
    columns |= {line.label: [f"{time:,.1f} µs" for time in line.times] for line in curve.lines[2:]}
    rows = zip(*columns.values(), (report["bottleneck"] for report in reports), strict=True)
    print_table([*columns, "Bottleneck"], rows, title=title, numeric=columns)
    click.echo("\nModelled, not measured on an NPU.")
    click.echo(f"Curve: {picture}" if picture else "--curve FILE.svg draws these times.")


def _one_launch(profiler: "Profiler", timeline: Path | None, trace: Path | None, as_json: bool, **call: Any) -> None:
    from tbe_ops.emulator.cycles.timeline import write_picture, write_trace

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
