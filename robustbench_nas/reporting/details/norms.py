"""The worst case over several norms."""

from itertools import islice, product

from robustbench_nas.core.text import counted
from robustbench_nas.reporting.details.evaluated import EvaluatedRow, once
from robustbench_nas.reporting.details.table import DetailRow, DetailTable, Quantity
from robustbench_nas.reporting.results.leaderboard import MOST_COMBINATIONS
from robustbench_nas.reporting.results.statistic import distinct

_ALL = "All norms"


def norm_table(rows: list[EvaluatedRow]) -> DetailTable:
    by_model: dict[tuple[tuple[str, ...], str], dict[str, list[EvaluatedRow]]] = {}
    for row in once(rows, lambda row: row.is_attacked and not row.setting.threat.smoothing):
        by_norm = by_model.setdefault((row.models, row.setting.test_set), {})
        by_norm.setdefault(row.setting.threat.norm, []).append(row)
    found = [
        _row(combination)
        for by_norm in by_model.values()
        if len(by_norm) > 1
        for combination in islice(product(*by_norm.values()), MOST_COMBINATIONS)
    ]
    norms = dict.fromkeys(title for row in found for title in row.values if title != _ALL)
    return DetailTable(
        name="norms",
        title="The worst case over norms",
        columns=tuple(Quantity(title=title) for title in (*norms, _ALL)),
        rows=tuple(found),
        notes=(
            "Accuracy in percent. Under all norms, an image counts only if it survives every attack in each.",
        ),
    )


def _row(rows: tuple[EvaluatedRow, ...]) -> DetailRow:
    first = rows[0]
    keys = {run.seed: tuple(key for row in rows for key in row.outcomes(run)) for run in first.row.runs}
    images = [counted(first.setting.images, "test image")] if first.setting.images else []
    return DetailRow(
        section=", ".join([first.setting.dataset, *(str(row.setting.threat) for row in rows), *images]),
        name=first.name,
        values={str(row.setting.threat.norm): row.worst_case for row in rows}
        | {_ALL: first.results.accuracy(keys)},
        warnings=distinct(warning for row in rows for warning in row.warnings),
    )
