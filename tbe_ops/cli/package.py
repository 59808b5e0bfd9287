"""`tbe-ops package`."""

import shlex
from pathlib import Path

import click

from tbe_ops.cli.output import json_option, print_json
from tbe_ops.core.errors import ToolchainError


@click.command()
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="The package goes to DIR/vendors/tbe_ops.",
)
@click.option("--sources-only", is_flag=True, help="Need no toolkit: leave the C++ for the package's build.sh.")
@json_option
def package(output: Path, sources_only: bool, as_json: bool) -> None:
    """Write the operators as a CANN vendor package."""
    from tbe_ops.deploy.custom_opp_path import CUSTOM_PATH, refusal
    from tbe_ops.deploy.package import BUILD_SCRIPT, LIBRARIES, write_package
    from tbe_ops.deploy.toolkit import find_toolkit

    toolkit = None
    if not sources_only:
        try:
            toolkit = find_toolkit()
        except ToolchainError as error:
            raise ToolchainError(f"{error}. To build on another machine, add --sources-only") from None
        click.echo(f"Compiling with the toolkit in {toolkit}", err=True)
    vendor = write_package(output, toolkit=toolkit).absolute()
    build_command = ["sh", str(vendor / BUILD_SCRIPT)] if sources_only else None
    if as_json:
        libraries = [] if sources_only else LIBRARIES
        print_json({"package": vendor, "toolkit": toolkit, "libraries": libraries, "build_command": build_command})
        return
    click.echo(f"Wrote {vendor}")
    if build_command:
        click.echo(f"It is not compiled yet. On the CANN machine, after set_env.sh: {shlex.join(build_command)}")
    entry = vendor.resolve() if refusal(vendor) else vendor  # `-o ../out` is fine once it is spelled without the dots
    if reason := refusal(entry):
        click.echo(
            f"{CUSTOM_PATH} cannot name this folder: {reason}. Move the package, or use `tbe-ops install --from`."
        )
    else:
        click.echo(f"To use it where it is: export {CUSTOM_PATH}={entry}")
