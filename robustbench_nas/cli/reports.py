"""The commands that report on a run folder."""

import json
from pathlib import Path
from typing import Annotated

import typer

from robustbench_nas.cli.options import Json, stdout

RunDir = Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a bench run.")]


def leaderboard(folder: RunDir, as_json: Json = False) -> None:
    """Rank a run's models by their worst case per image."""
    from robustbench_nas.reporting.report import load_report
    from robustbench_nas.reporting.terminal import print_leaderboard
    from robustbench_nas.store.run_folder import RunFolder

    results = load_report(RunFolder(folder))
    if as_json:
        typer.echo(results.leaderboard_json(), nl=False)
    else:
        print_leaderboard(results, stdout())


def report(folder: RunDir) -> None:
    """Print a run's tables, and write them to DIR/report as Markdown, LaTeX, CSV, JSON and HTML."""
    from robustbench_nas.core.text import printable
    from robustbench_nas.reporting.report import load_report, write_report
    from robustbench_nas.reporting.terminal import print_tables
    from robustbench_nas.store.run_folder import RunFolder

    run = RunFolder(folder)
    results = load_report(run)
    write_report(results, run)
    print_tables(results, stdout())
    typer.echo(f"\nWrote {printable(str(run.report_folder))}; start with index.html.")


def export(
    folder: RunDir,
    row: Annotated[int | None, typer.Option(min=1, help="Counted from the leaderboard's top.")] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="Which of the row's models.", show_default="the first")
    ] = None,
) -> None:
    """Print a row of the leaderboard as RobustBench's model-info JSON."""
    from robustbench_nas.reporting.formats.robustbench import model_info
    from robustbench_nas.reporting.report import load_report
    from robustbench_nas.store.run_folder import RunFolder

    run = RunFolder(folder)
    typer.echo(json.dumps(model_info(load_report(run), run, row, seed), indent=2))
