"""`tbe-ops profile`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tbe_ops.cli.model_options import choice_option, gelu_matmul_options, shape_option, soc_option
from tbe_ops.cli.output import json_option, print_json, print_table
from tbe_ops.core.files import check_outputs

if TYPE_CHECKING:
    from tbe_ops.emulator.cycles.profile import Profile

_HEADLINES = {
    "modelled_us": ("Time", "{:,.1f} µs"),
    "no_overlap_us": ("  if CANN does not overlap the cube and vector cores", "{:,.1f} µs"),
    "unfused_us": ("Unfused pair", "{:,.1f} µs"),
    "unfused_gelu_us": ("  GELU", "{:,.1f} µs"),
    "unfused_matmul_us": ("  matmul", "{:,.1f} µs"),
    "speedup": ("Speed-up over the pair", "{:.3f}×"),
    "cube_utilisation": ("Cube utilisation", "{:.1%}"),
    "bandwidth_utilisation": ("Share of memory bandwidth", "{:.1%}"),
    "bottleneck": ("Bottleneck", "{}"),
    "cores": ("Cores at work", "{}"),
}


class Kernels(click.Group):
    """Says why an operator has no command."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        from tbe_ops.operators.registry import operators

        if cmd_name not in self.commands and cmd_name in operators() and cmd_name not in profile.commands:
            ctx.fail(f"no timing is claimed for {cmd_name}: its schedule is CANN's own, which the model cannot see")
        if cmd_name not in self.commands and not ctx.resilient_parsing:
            ctx.fail(f"cannot {self.name} {cmd_name!r}; choose {' or '.join(self.commands)}")
        return super().get_command(ctx, cmd_name)


def pass_json_on(as_json: bool) -> None:
    """`--json` may also stand before the operator."""
    ctx = click.get_current_context()
    ctx.default_map = {str(ctx.invoked_subcommand): {"as_json": as_json}}


@click.group(cls=Kernels, subcommand_metavar="OPERATOR --shape ...")
@json_option
def profile(as_json: bool) -> None:
    """Time a kernel on the cycle model, without data.

    Every figure is modelled, not measured on an NPU. No timing is claimed for the norms, which CANN schedules.
    """
    pass_json_on(as_json)


def _outputs(command: Callable[..., Any]) -> Callable[..., Any]:
    timeline = click.option(
        "--timeline", metavar="FILE", type=Path, help="Draw the busiest core's pipes in this SVG file."
    )
    trace = click.option(
        "--trace", metavar="FILE", type=Path, help="Write its instructions as JSON for ui.perfetto.dev."
    )
    return timeline(trace(json_option(command)))


@profile.command("gelu_matmul")
@gelu_matmul_options
@_outputs
def _gelu_matmul(
    shape: tuple[int, int, int], soc: str, timeline: Path | None, trace: Path | None, as_json: bool, **options: Any
) -> None:
    """GELU(x) · w, beside a GELU kernel followed by a matmul kernel."""
    from tbe_ops.operators.gelu_matmul import profile as gelu_matmul

    check_outputs([path for path in (timeline, trace) if path])
    _show(gelu_matmul.profile(gelu_matmul.Case(soc, *shape, **options)), timeline, trace, as_json)


@profile.command("rope")
@shape_option("B,S,N,D", (1, 1, 8, 128), limit_log2=33)
@soc_option
@choice_option("--dtype", ["float16", "bfloat16", "float32"], "Of x.")
@choice_option("--mode", ["half", "interleaved"], "How elements are paired.")
@choice_option("--layout", ["BSND", "BNSD"], "Of x. --shape is B,S,N,D in either.")
@click.option("--rotary-dim", type=int, help="How many elements of a head rotate.  [default: D]")
@click.option("--positions", is_flag=True, help="Pick the tables' rows through a positions tensor.")
@_outputs
def _rope(
    shape: tuple[int, ...], soc: str, timeline: Path | None, trace: Path | None, as_json: bool, **options: Any
) -> None:
    """Rotary embedding, with its share of memory bandwidth."""
    from tbe_ops.operators.rope import profile as rope

    check_outputs([path for path in (timeline, trace) if path])
    _show(rope.profile(soc, shape, **options), timeline, trace, as_json)


def _show(result: "Profile", timeline: Path | None, trace: Path | None, as_json: bool) -> None:
    from tbe_ops.emulator.cycles.timeline import write_picture, write_trace

    report, timing = result
    title = f"{report['operator']} {'×'.join(map(str, report['shape']))} on {report['soc']}, modelled"
    for path, write in ((timeline, write_picture), (trace, write_trace)):
        if path:
            write(timing, f"{title}: core {timing.block}", path.resolve())
    if as_json:
        print_json(report)
        return

    rows = [[label, style.format(report[key])] for key, (label, style) in _HEADLINES.items() if report.get(key)]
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


def format_tiles(tiles: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in tiles.items())


def _size(size: int) -> str:
    for unit, name in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size} B"
