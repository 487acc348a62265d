"""The command that compares search strategies without training anything."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from robustbench_nas.cli.options import Json, stdout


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
    from robustbench_nas.api.comparison import compare_strategies
    from robustbench_nas.reporting.comparison import print_comparison

    named = {
        "strategies": strategy,
        "budget": budget,
        "seeds": seeds,
        "first_seed": first_seed,
        "noise": noise,
    }
    table = {"decisions": decisions, "columns": column, "unit": unit, "out": out}
    given: dict[str, Any] = {key: value for key, value in (named | table).items() if value is not None}
    found = compare_strategies(problems or "interacting", **given)
    if as_json:
        typer.echo(json.dumps(found, indent=2))
    else:
        print_comparison(found, stdout())
