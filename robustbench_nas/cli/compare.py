"""The command that compares search strategies without training anything."""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from robustbench_nas.cli.options import Json, stderr, stdout
from robustbench_nas.core.errors import InputError, suggest

if TYPE_CHECKING:
    from robustbench_nas.strategies.comparison.problem import Problem


class Unit(StrEnum):
    percent = "percent"
    fraction = "fraction"


def compare_strategies(
    problems: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PROBLEM]...",
            help="A CSV table of architectures, or interacting (the default), rising or shared-weights.",
        ),
    ] = None,
    strategy: Annotated[
        list[str] | None,
        typer.Option(
            help="NAME[:OPTION=VALUE,...]; repeat it. Random search always runs.",
            show_default="surrogate, evolution, abandit",
        ),
    ] = None,
    budget: Annotated[
        int | None, typer.Option(min=1, max=10_000, help="Trials of each search.", show_default="ABandit's")
    ] = None,
    seeds: Annotated[int, typer.Option(min=5, max=10_000, help="Searches by each strategy.")] = 30,
    first_seed: Annotated[int, typer.Option(help="Tune on some seeds and report on others.")] = 0,
    noise: Annotated[float, typer.Option(help="Standard deviation of a reward, in points.")] = 1.0,
    decisions: Annotated[
        str, typer.Option(help="A table's decision columns: names or patterns, between commas.")
    ] = "edge*",
    column: Annotated[
        list[str] | None,
        typer.Option(help="A table's column of accuracies; repeat it.", show_default="all but the decisions"),
    ] = None,
    unit: Annotated[
        Unit | None, typer.Option(help="Of a table's accuracies.", show_default="percent, if any is above 1")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(file_okay=False, help="A folder for the results and the regret curves.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Compare search strategies at equal budgets, on a table of architectures or synthetic problems."""
    from rich.progress import Progress

    from robustbench_nas.cli.compare_output import print_comparison, save_comparison
    from robustbench_nas.strategies.comparison.compare import compare

    if not 0 <= noise <= 100:
        raise InputError(f"--noise is {noise}. Give points of accuracy, from 0 to 100.")
    loaded = _load(problems or ["interacting"], decisions, column or [], unit)
    if out:
        out.mkdir(parents=True, exist_ok=True)
    console = stderr()
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Searching", total=1)
        comparison = compare(
            strategy or ["surrogate", "evolution", "abandit"],
            loaded,
            budget=budget,
            seeds=range(first_seed, first_seed + seeds),
            noise=noise / 100,
            progress=lambda share: bar.update(task, completed=share),
        )
    if as_json:
        typer.echo(comparison.model_dump_json(indent=2))
    else:
        print_comparison(comparison, stdout())
    if out:
        save_comparison(comparison, out)


def _load(names: Sequence[str], decisions: str, columns: Sequence[str], unit: Unit | None) -> list["Problem"]:
    from robustbench_nas.strategies.comparison.synthetic import SYNTHETIC
    from robustbench_nas.strategies.comparison.table import load_table

    problems = []
    for name in names:
        if name in SYNTHETIC:
            problems.append(SYNTHETIC[name])
        elif Path(name).is_file():
            problems += load_table(Path(name), decisions, columns, unit)
        else:
            raise InputError(f"{name!r} is neither a file nor a built-in problem. {suggest(name, SYNTHETIC)}")
    if len({problem.name for problem in problems}) < len(problems):
        raise InputError(
            "Two problems have the same name. Rename a column, or compare on one table at a time."
        )
    return problems
