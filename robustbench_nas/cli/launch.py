"""Showing a plan, and asking before a long one starts. Every command that runs stages shares this."""

import shlex
import sys

import typer

from robustbench_nas.api.runs import Run
from robustbench_nas.cli.options import stderr, stdout
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.text import printable
from robustbench_nas.execution.scheduler import Summary
from robustbench_nas.grids.grid import Grid

ASK_ABOVE_HOURS = 4


def launch(run: Run, *, dry_run: bool, yes: bool) -> Summary:
    seconds = run.estimate(stdout() if dry_run else stderr(), list_stages=dry_run)
    if dry_run:
        raise typer.Exit
    # A grid's profile for the CPU is its author's answer to that question.
    if seconds > ASK_ABOVE_HOURS * 3600 and not (yes or run.grid.is_for_cpu):
        _confirm(run.grid, seconds)
    return run.start(command_line(), stderr())


def command_line() -> str:
    return shlex.join(["rbnas", *sys.argv[1:]])


def _confirm(grid: Grid, seconds: float) -> None:
    others = " or ".join(f"--profile {name}" for name in grid.smaller_profiles)
    advice = f" For a shorter run, try {others}." if others else ""
    message = f"This plan will take about {seconds / 3600:,.0f} hours.{advice}"
    if not sys.stdin.isatty():
        raise InputError(f"{message} To start it as it is, add --yes.")
    if not typer.confirm(f"{printable(message)} Start it?", err=True):
        raise typer.Exit(2)
