"""The rbnas command: its subcommands, and how errors end it."""

import atexit
import gc
import io
import sys
from typing import Annotated, NoReturn

import typer

from robustbench_nas.cli import (
    audit,
    bench,
    check,
    compare,
    doctor,
    evaluate,
    folders,
    listing,
    reports,
    single_stage,
    status,
)
from robustbench_nas.cli.declaring import add_command
from robustbench_nas.cli.options import stderr
from robustbench_nas.core.errors import (
    BrokenProofError,
    DeviceError,
    InputError,
    PluginError,
    explaining_full_disk,
)
from robustbench_nas.core.text import printable
from robustbench_nas.core.version import VERSION
from robustbench_nas.execution.allocator import keep_freed_memory

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
for function in (
    *(bench.bench, evaluate.evaluate, single_stage.train, single_stage.search),
    *(reports.leaderboard, reports.report, reports.export, status.status, folders.merge, folders.clean),
    *(audit.audit_search, compare.compare_strategies, evaluate.compare_attacks, check.check, doctor.doctor),
):
    add_command(app, function)
add_command(app, listing.list_names, "list")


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
    keep_freed_memory()
    # Torch's modules make a million lasting objects, which Python would search for cycles again and again.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    try:
        with explaining_full_disk():
            app(prog_name="rbnas")
    except InputError as error:
        _fail(error, 2)
    except (BrokenProofError, DeviceError, PluginError, OSError) as error:
        _fail(error, 1)


def _fail(error: Exception, code: int) -> NoReturn:
    stderr().print(f"Error: {printable(str(error))}", soft_wrap=True)
    sys.exit(code)
