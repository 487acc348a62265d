"""The rbnas command: its subcommands, and how errors end it."""

import io
import sys
from functools import partial
from typing import Annotated, NoReturn

import typer

from robustbench_nas.cli import (
    audit,
    bench,
    check,
    compare,
    compare_attacks,
    doctor,
    evaluate,
    folders,
    listing,
    reports,
    single_stage,
    status,
)
from robustbench_nas.cli.options import stderr
from robustbench_nas.cli.repeats import OneValueEach
from robustbench_nas.core.errors import DeviceError, InputError, PluginError
from robustbench_nas.core.text import printable
from robustbench_nas.core.version import VERSION

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
command = partial(app.command, cls=OneValueEach)
command()(bench.bench)
command()(evaluate.evaluate)
command()(reports.leaderboard)
command()(reports.report)
command()(reports.export)
command()(status.status)
command()(folders.merge)
command()(folders.clean)
command()(single_stage.search)
command()(single_stage.train)
command()(audit.audit_search)
command()(compare.compare_strategies)
command()(compare_attacks.compare_attacks)
command()(check.check)
command()(doctor.doctor)
command("list")(listing.list_names)


def _print_version(asked: bool) -> None:
    if asked:
        print(VERSION)
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find out which architecture, trained with which defense, is really robust."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A Windows code page lacks most characters.
    try:
        app(prog_name="rbnas")
    except InputError as error:
        _fail(error, 2)
    except (DeviceError, PluginError, OSError) as error:
        _fail(error, 1)


def _fail(error: Exception, code: int) -> NoReturn:
    stderr().print(f"Error: {printable(str(error))}", soft_wrap=True)
    sys.exit(code)
