"""The commands that report on a run folder."""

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

    results = load_report(RunFolder(folder))
    write_report(results, folder / "report")
    print_tables(results, stdout())
    typer.echo(f"\nWrote {printable(str(folder / 'report'))}; start with index.html.")
