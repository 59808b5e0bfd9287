"""What `profile` and `tune` share: a command for each operator that offers a profiler, with its options."""

import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from tbe_ops.backends.dispatch import DEFAULT_SOC
from tbe_ops.operators.registry import operators, parts

if TYPE_CHECKING:
    from tbe_ops.emulator.cycles.profile import Profiler, Setting

_SIZE_LIMIT_LOG2 = 31  # a kernel gets its sizes as int32


class KernelCommands(click.Group):
    """The commands are copies of `template`, whose function takes the profiler first. They are found only when needed.

    `summary` gives a command's help, or nothing for a profiler that this group cannot use.
    """

    def __init__(self, template: click.Command, summary: Callable[["Profiler"], str], **settings: Any) -> None:
        super().__init__(subcommand_metavar="OPERATOR --shape ...", **settings)
        self._template, self._summary = template, summary

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for name, profiler in _profilers().items() if self._summary(profiler)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in (names := self.list_commands(ctx)):
            if ctx.resilient_parsing:
                return None
            if cmd_name in operators() and cmd_name not in _profilers():
                ctx.fail(f"no timing is claimed for {cmd_name}: its schedule is CANN's own, which the model cannot see")
            ctx.fail(f"cannot {self.name} {cmd_name!r}; choose {' or '.join(names)}")
        profiler = _profilers()[cmd_name]
        options = [
            click.Option(["--shape"], required=True, metavar=profiler.axes, callback=_parse_shape, help="The sizes."),
            click.Option(["--soc"], default=DEFAULT_SOC, show_default=True, help="The chip."),
            *map(_option, profiler.settings),
            *self._template.params,
        ]
        assert self._template.callback
        run = partial(self._template.callback, profiler)
        return click.Command(cmd_name, callback=run, params=options, help=self._summary(profiler))


def pass_json_on(as_json: bool) -> None:
    """`--json` may also stand before the operator."""
    ctx = click.get_current_context()
    ctx.default_map = {str(ctx.invoked_subcommand): {"as_json": as_json}}


def format_tiles(tiles: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in tiles.items())


def _profilers() -> dict[str, "Profiler"]:
    return {name: profiler for module in parts("profile") for name, profiler in module.PROFILERS.items()}


def _option(setting: "Setting") -> click.Option:
    flag, values = [f"--{setting.name.replace('_', '-')}"], setting.values
    if values is bool:
        return click.Option(flag, is_flag=True, help=setting.help)
    if isinstance(values, type):
        return click.Option(flag, type=values, help=setting.help)
    return click.Option(flag, type=click.Choice(values), default=values[0], show_default=True, help=setting.help)


def _parse_shape(ctx: click.Context, param: click.Parameter, text: str) -> tuple[int, ...]:
    sizes, axes = re.split("[,xX×*]", text), str(param.metavar)
    return parse_sizes(text, sizes if len(sizes) == len(axes.split(",")) else [], axes)


def parse_sizes(text: str, sizes: list[str], expected: str) -> tuple[int, ...]:
    """`sizes` are the parts of `text`, or none if their number is wrong."""
    if not sizes or not all(size.strip().isdecimal() and float(size) for size in sizes):
        raise click.BadParameter(f"{text!r} is not {expected}, each a positive integer")
    if max(map(float, sizes)) >= 2**_SIZE_LIMIT_LOG2:
        raise click.BadParameter(f"{text!r} is past the model's limit: a size must be below 2^{_SIZE_LIMIT_LOG2}")
    return tuple(map(int, sizes))
