"""The options that `fuse` and `convert` share. Each gives the field of `Options` that has its name."""

from collections.abc import Callable
from pathlib import Path

import click

from tbe_ops.core.input_shapes import format_shapes, parse_shapes
from tbe_ops.fusion.options import Options, operator_names


def _operators_option(flag: str, help: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        flag, metavar="NAME", multiple=True, callback=lambda _, __, names: operator_names(names), help=help
    )


_OPTIONS = [
    _operators_option("--only", "Fuse only this operator, by its function's name. Repeatable."),
    _operators_option("--skip", "Do not fuse this operator. Repeatable."),
    click.option("--force", is_flag=True, help="Also fuse what is modelled to be slower on the chip."),
    click.option(
        "--input-shape",
        metavar="NAME:SIZES",
        multiple=True,
        callback=lambda _, __, texts: parse_shapes(texts),
        help="Such as ids:1,128. A size may stay open, as -1 or a range 1~8. Repeatable. [default: the model's]",
    ),
    click.option("--dynamic-dims", metavar="CHOICES", help="Values for the sizes that are -1, such as '1,128;8,512'."),
    click.option("--verify", is_flag=True, help="Run both models on the CPU, and go on only if they agree."),
    click.option(
        "--inputs",
        metavar="FILE.npz",
        type=click.Path(path_type=Path),
        help="The inputs for --verify, by name. [default: random ones]",
    ),
]


def fusion_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def as_arguments(options: Options) -> list[str]:
    """Those with which `tbe-ops fuse` gets these options, but for the target."""
    values = {
        "--soc": [options.soc],
        "--only": options.only,
        "--skip": options.skip,
        "--dtype": [options.dtype],
        "--keep-dtype": options.keep_dtype,
        "--input-shape": [format_shapes(options.input_shape)],
        "--dynamic-dims": [options.dynamic_dims],
        "--inputs": [options.inputs],
    }
    words = [word for flag, given in values.items() for value in given if value for word in (flag, str(value))]
    return [*words, *["--force"] * options.force, *["--verify"] * options.verify]
