"""What every command shares: the `--json` option, tables, progress, and errors with their exit status."""

import codecs
import io
import json
import math
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from tbe_ops.core.errors import ArgumentError, ToolchainError
from tbe_ops.core.files import file_path

FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130

json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON on standard output.")


class OutputFile(click.ParamType):
    name = "file"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        return file_path(value)


def print_json(document: Any) -> None:
    """Print strict JSON: a NaN or an infinity becomes null."""
    click.echo(json.dumps(_finite(document), indent=2, default=str))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[str]], *, title: str | None = None, numeric: Collection[str] = ()
) -> None:
    """Print cells as plain text, never as markup. The columns named in `numeric` are aligned right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(title=title and Text(title), title_justify="left", box=box.SIMPLE_HEAD, show_edge=False)
    for column in columns:
        table.add_column(Text(column), justify="right" if column in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    # A pipe or a log has no width to fold at.
    Console(width=None if sys.stdout.isatty() else 1000).print(table)


@contextmanager
def progress(total: int) -> Iterator[Callable[[str], None]]:
    """Yield a function to call as each step starts. Standard error gets a bar, or in a log a line a step."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False)
    task = bar.add_task("", total=total)
    started = 0

    def start(step: str) -> None:
        nonlocal started
        bar.update(task, completed=started, description=step)
        started += 1
        if bar.disable:
            click.echo(f"[{started}/{total}] {step}", err=True)

    with bar:
        yield start


def _stand_in(error: UnicodeError) -> tuple[bytes, int]:
    """For a character that the locale lacks, as GBK does µ. An undecodable byte of a file name stays as it was."""
    assert isinstance(error, UnicodeEncodeError)
    character = error.object[error.start]
    errors = "surrogateescape" if "\udc80" <= character <= "\udcff" else "backslashreplace"
    return {"µ": "u", "×": "x"}.get(character, character).encode("ascii", errors), error.start + 1


def exit_status(command: click.Command, arguments: Sequence[str]) -> int:
    """Run a command line, reporting any error in one message. A command fails with `raise click.exceptions.Exit(1)`."""
    as_json = "--json" in arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        codecs.register_error(__name__, _stand_in)
        sys.stdout.reconfigure(errors=__name__)
    try:
        return command.main(list(arguments), prog_name="tbe-ops", standalone_mode=False) or 0
    except click.UsageError as error:
        if not as_json:
            error.show()
            return BAD_INPUT
        message, status = error.format_message(), BAD_INPUT
    except click.Abort:
        message, status = "interrupted", INTERRUPTED
    except ArgumentError as error:
        message, status = str(error), BAD_INPUT
    except (ToolchainError, OSError) as error:
        message, status = str(error), FAILED
    except Exception as error:
        if os.environ.get("TBE_OPS_TRACEBACK"):
            raise
        message, status = f"{type(error).__name__}: {error} (TBE_OPS_TRACEBACK=1 shows where)", FAILED
    click.echo(f"Error: {message}", err=True)
    if as_json:
        print_json({"error": message, "status": status})
    return status
