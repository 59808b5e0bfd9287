"""The options that `profile` and `tune` share."""

import math
import re
from collections.abc import Callable
from typing import Any

import click

from tbe_ops.backends.dispatch import DEFAULT_SOC

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def shape_option(axes: str, least_sizes: tuple[int, ...], limit_log2: int) -> Decorator:
    """The model follows every instruction of a core, so the work is limited. A size counts as at least one tile."""

    def parse(ctx: click.Context, param: click.Parameter, text: str) -> tuple[int, ...]:
        sizes = [size.strip() for size in re.split("[,xX×*]", text)]
        if len(sizes) != len(axes.split(",")) or not all(size.isdecimal() and int(size) for size in sizes):
            raise click.BadParameter(f"{text!r} is not {axes}, each a positive integer")
        if math.prod(map(max, map(int, sizes), least_sizes)) > 2**limit_log2:
            raise click.BadParameter(f"{text!r} is past the model's limit of 2^{limit_log2} for the product of {axes}")
        return tuple(map(int, sizes))

    return click.option("--shape", required=True, metavar=axes, callback=parse, help="The sizes.")


def choice_option(name: str, choices: list[str], text: str) -> Decorator:
    """The first choice is the default."""
    return click.option(name, type=click.Choice(choices), default=choices[0], show_default=True, help=text)


soc_option = click.option("--soc", default=DEFAULT_SOC, show_default=True, help="The chip.")


def gelu_matmul_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """But for the shape, they are named as the fields of `timing.gelu_matmul.Case`."""
    options = (
        shape_option("M,K,N", (128, 256, 256), limit_log2=43),
        soc_option,
        choice_option("--w-format", ["FRACTAL_NZ", "ND"], "ATC converts a constant weight to FRACTAL_NZ beforehand."),
        click.option("--transpose-w", is_flag=True, help="w is [N, K]."),
        choice_option("--approximate", ["tanh", "none"], "The form of GELU; none is erf."),
        click.option("--bias", is_flag=True, help="Add a bias."),
        choice_option("--out-dtype", ["float16", "float32"], "The result's dtype."),
    )
    for option in reversed(options):
        command = option(command)
    return command
