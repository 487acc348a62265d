"""What each candidate did on held-out training images."""

from collections.abc import Iterator

from robustbench_nas.core.results import Contest
from robustbench_nas.reporting.details.evaluated import EvaluatedRow
from robustbench_nas.reporting.details.table import DetailRow, DetailTable, Quantity
from robustbench_nas.reporting.results.statistic import Missing, Statistic

_TITLES = ("Clean", "Robust")


def candidate_table(rows: list[EvaluatedRow]) -> DetailTable:
    chosen = {row.models: (row, found) for row in rows if (found := row.results.selection(row.models))}
    return DetailTable(
        name="candidates",
        title="Candidates, on held-out training images",
        tested="Candidate",
        columns=tuple(Quantity(title=title) for title in _TITLES),
        rows=tuple(line for row, selection in chosen.values() for line in _lines(row, selection)),
        notes=(
            "Accuracy in percent with seed 0, clean and under cascade at the training's ε, or proved "
            "if the defense is for smoothing. No test image was used.",
            "The best of several results flatters its candidate. Report the winner's test results.",
        ),
    )


def _lines(row: EvaluatedRow, selection: Contest) -> Iterator[DetailRow]:
    name = f"{row.name} ({row.row.sweep})" if row.row.sweep and row.row.training_eps is None else row.name
    for settings, found in selection.candidates.items():
        failed = Missing(status="failed", message=found.failure)
        yield DetailRow(
            section=f"{name} on {row.setting.dataset}, {found.images:,} images",
            name=f"{settings} (chosen)" if settings == selection.winner else settings,
            values={
                title: Statistic.over({0: failed if result is None else result})
                for title, result in zip(_TITLES, (found.clean, found.robust), strict=True)
            },
        )
