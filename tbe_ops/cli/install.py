"""`tbe-ops install`."""

import tempfile
from pathlib import Path

import click

from tbe_ops.cli.output import json_option, print_json
from tbe_ops.core.errors import ArgumentError, ToolchainError


@click.command()
@click.option(
    "--from",
    "source",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A package that is already built. [default: build one]",
)
@click.option("--uninstall", is_flag=True, help="Remove the package instead.")
@json_option
def install(source: Path | None, uninstall: bool, as_json: bool) -> None:
    """Install the operators into CANN, as the vendor tbe_ops.

    An earlier copy is replaced, but not another's folder of that name. Other vendors keep their files and their order
    in load_priority.
    """
    from tbe_ops.deploy.install import (
        built_package,
        check_age,
        config_warnings,
        find_installed,
        install_package,
        uninstall_package,
    )
    from tbe_ops.deploy.load_priority import read_priority
    from tbe_ops.deploy.package import check_removable, write_package
    from tbe_ops.deploy.toolkit import VENDOR, find_opp, find_toolkit

    if source and uninstall:
        raise ArgumentError("--from does not go with --uninstall")
    vendor = built_package(source) if source else None
    opp = find_opp()
    target = opp / "vendors" / VENDOR
    warnings = check_age(vendor) if vendor else []
    if uninstall:
        message = f"Removed {target}" if uninstall_package(opp) else f"Nothing is installed in {target}"
    else:
        check_removable(target)  # before the slow build
        with tempfile.TemporaryDirectory(prefix="tbe-ops-install-") as folder:
            install_package(vendor or write_package(Path(folder), toolkit=find_toolkit()), opp)
        message = f"Installed {target}"
        try:
            if (loaded := find_installed()).resolve() != target.resolve():
                warnings.append(f"CANN will load {loaded} instead, as ASCEND_CUSTOM_OPP_PATH names it")
        except ToolchainError as error:
            warnings.append(str(error))
    for warning in warnings + config_warnings():
        click.echo(f"Warning: {warning}", err=True)

    priority = read_priority(opp / "vendors/config.ini")
    if as_json:
        print_json({"path": target, "installed": not uninstall, "load_priority": priority})
    else:
        click.echo(message + (f"\nload_priority={','.join(priority)}" if priority else ""))
