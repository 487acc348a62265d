"""Showing and saving a comparison of strategies."""

from pathlib import Path
from typing import Any

from rich.console import Console

from robustbench_nas.reporting.formats.console import print_table
from robustbench_nas.reporting.formats.csv import csv_text
from robustbench_nas.reporting.tables.text_table import Cell, Header, Section, TextTable
from robustbench_nas.store.atomic import write_atomically
from robustbench_nas.strategies.comparison.results import CONTROL, Comparison, Standing

_RESULTS = ("Regret", "Gain", "To random", "p", "Verdict", "ms a trial")
_NOTES = [
    "Regret: points of true accuracy from the recommended architecture to the best, with a 95% interval.",
    "Gain: the fraction of the way from the average architecture to the best.",
    "To random: the ratio of mean regrets. p: a paired t-test against random search, not corrected for "
    "the number of rows; the verdict is taken at 0.05.",
]


def print_comparison(found: dict[str, Any], console: Console) -> None:
    comparison = Comparison.model_validate(found)
    sections = [
        _section(
            f"{problem.name}: {len(problem.choices)} decisions, {problem.budget} trials", problem.standings
        )
        for problem in comparison.problems
    ]
    if len(sections) > 1:
        sections.append(_section("Mean over the problems", comparison.overall))
    ended_early = [
        f"{name} ended after {standing.trials:g} of {problem.budget} trials on {problem.name}."
        for problem in comparison.problems
        for name, standing in problem.standings.items()
        if standing.trials < problem.budget
    ]
    title = f"Strategies over {len(comparison.seeds)} seeds, with noise of {100 * comparison.noise:g}%"
    columns = [Header("Strategy", numeric=False), *(Header(name, block=name) for name in _RESULTS)]
    print_table(TextTable(title, columns, sections, None, ended_early, _NOTES), console)


def save_comparison(comparison: Comparison, folder: Path) -> None:
    from robustbench_nas.reporting.plots.regret import curves_svg

    points = (
        {"problem": problem.name, "strategy": name, "trials": trials, **regret.model_dump()}
        for problem in comparison.problems
        for name, curve in problem.curves.items()
        for trials, regret in curve.items()
    )
    header = ["problem", "strategy", "trials", "mean", "low", "high"]
    write_atomically(folder / "comparison.json", comparison.model_dump_json(indent=2) + "\n")
    write_atomically(folder / "regret.csv", csv_text(header, points))
    write_atomically(folder / "regret.svg", curves_svg(comparison))


def _section(heading: str, standings: dict[str, Standing]) -> Section:
    ranked = sorted(standings.items(), key=lambda item: item[1].regret.mean)
    return Section(
        heading, [[Cell(text) for text in (name, *_results(standing))] for name, standing in ranked]
    )


def _results(standing: Standing) -> list[str]:
    regret, ratio = standing.regret, standing.ratio_to_random
    p_value = verdict = ""
    if difference := standing.against.get(CONTROL):
        p_value = "<0.001" if difference.p_value < 0.001 else f"{difference.p_value:.3f}"
        verdict = "better" if difference.high < 0 else "worse" if difference.low > 0 else "unclear"
    return [
        f"{100 * regret.mean:.2f} ± {100 * (regret.high - regret.mean):.2f}",
        f"{standing.gain:.0%}",
        "" if ratio is None else f"{ratio:.2f}",
        p_value,
        verdict,
        f"{1000 * standing.seconds_per_trial:.1f}",
    ]
