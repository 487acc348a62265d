"""Showing a plan, and asking before a long one starts. Every command that plans a grid shares this."""

import shlex
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from robustbench_nas.cli.options import stderr, stdout
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.text import printable

if TYPE_CHECKING:
    from robustbench_nas.api.runs import Run

ASK_ABOVE_HOURS = 4


@dataclass(frozen=True, kw_only=True)
class Launch:
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Change a grid key, such as train.epochs=5. Repeatable."
        ),
    ] = None
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print what the plan will cost; run nothing.")
    ] = False
    every_stage: Annotated[bool, typer.Option("--every-stage", help="A dry run that lists every stage.")] = (
        False
    )
    estimate_for: Annotated[
        str | None, typer.Option(metavar="GPU", help="A dry run for a GPU that is not here, such as a100.")
    ] = None
    yes: Annotated[bool, typer.Option("--yes", help="Start a plan of many hours without asking.")] = False

    @property
    def is_dry(self) -> bool:
        return bool(self.dry_run or self.every_stage or self.estimate_for)

    def overrides(self) -> dict[str, Any]:
        from robustbench_nas.api.runs import read_overrides

        return read_overrides(self.settings or ())

    def start(self, run: "Run", other_profiles: Mapping[str, Callable[[], "Run"]] | None = None) -> bool:
        """Shows the plan and runs it. Returns whether every stage ended well."""
        if self.is_dry:
            from robustbench_nas.api.bills import print_bill

            print_bill(
                run, other_profiles or {}, stdout(), gpu_name=self.estimate_for, every_stage=self.every_stage
            )
            raise typer.Exit
        run.refuse_to_start()
        seconds = run.estimate(stderr())
        # A grid's profile for the CPU is its author's answer to that question.
        if seconds > ASK_ABOVE_HOURS * 3600 and not (self.yes or run.grid.is_for_cpu or run.grid.time_budget):
            others = [*(f"--profile {name}" for name in run.grid.smaller_profiles), "--time-budget 1h"]
            advice = f" For a shorter run, try {' or '.join(others)}."
            message = f"This plan will take about {seconds / 3600:,.0f} hours.{advice}"
            if not sys.stdin.isatty():
                raise InputError(f"{message} To start it as it is, add --yes.")
            if not typer.confirm(f"{printable(message)} Start it?", err=True):
                raise typer.Exit(2)
        return not run.start(command_line(), stderr()).failed


def command_line() -> str:
    return shlex.join(["rbnas", *sys.argv[1:]])
