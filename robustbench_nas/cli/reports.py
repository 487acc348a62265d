"""The commands that report on a run folder."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from robustbench_nas.cli.options import Json, stdout, tell
from robustbench_nas.core.text import printable

if TYPE_CHECKING:
    from robustbench_nas.store.run_folder import RunFolder

RunDir = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
GridName = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Which of the folder's grids.", show_default="the last one planned"),
]


def open_run(folder: Path, grid: str | None) -> "RunFolder":
    """Opens the folder as one grid sees it. If none of several was chosen, it says which is meant."""
    from robustbench_nas.store.run_folder import RunFolder

    run = RunFolder(folder, grid)
    if grid is None and run.has_several_grids():
        run = RunFolder(folder, run.manifest().grid)
        note = f"This folder has several grids. This is {run.grid!r}; choose another with --grid NAME."
        tell(note)
    return run


def leaderboard(folder: RunDir, as_json: Json = False, grid: GridName = None) -> None:
    """Rank a run's models by their worst case per image."""
    from robustbench_nas.reporting.report import load_report
    from robustbench_nas.reporting.terminal import print_leaderboard

    results = load_report(open_run(folder, grid))
    if as_json:
        typer.echo(results.leaderboard_json(), nl=False)
    else:
        print_leaderboard(results, stdout())


def report(
    folder: RunDir,
    out: Annotated[
        Path | None,
        typer.Option(file_okay=False, help="Write here, and nothing in DIR.", show_default="DIR/report"),
    ] = None,
    grid: GridName = None,
) -> None:
    """Print a run's tables, and write them as Markdown, LaTeX, CSV, JSON and HTML."""
    from robustbench_nas.reporting.report import load_report, write_report
    from robustbench_nas.reporting.terminal import print_tables

    run = open_run(folder, grid)
    results = load_report(run)
    try:
        written = write_report(results, run, out)
    except OSError as error:
        raise OSError(f"The report can't be written ({error}). Give --out a folder that can be.") from None
    print_tables(results, stdout())
    typer.echo(f"\nWrote {printable(str(written))}; start with index.html.")


def export(
    source: Annotated[
        Path, typer.Argument(metavar="PATH", help="A run folder; with --to, also a model file.")
    ],
    row: Annotated[
        str | None,
        typer.Option(metavar="NAME|N", help='Such as "lenet + pgd", or its place on the leaderboard.'),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="Which of the row's models.", show_default="the first")
    ] = None,
    to: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the model as .pt2 or .onnx.")] = None,
    plugin: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE.py:NAME", help="Code of yours that the model needs. Repeatable."),
    ] = None,
    grid: GridName = None,
) -> None:
    """Write a row's model as a file that runs without rbnas, or else print RobustBench's model-info JSON."""
    from robustbench_nas.reporting.formats.robustbench import model_info
    from robustbench_nas.reporting.report import load_report

    if to is None:
        run = open_run(source, grid)
        typer.echo(json.dumps(model_info(load_report(run), run, row, seed), indent=2))
        return
    from robustbench_nas.api.models import export_stored

    grid = open_run(source, grid).grid if source.is_dir() else grid
    export_stored(source, to, row=row, seed=seed, grid=grid, plugins=plugin or ())
    typer.echo(
        f"Wrote {printable(str(to))}. It takes pixels in [0, 1], and gives the logits of the original."
    )
