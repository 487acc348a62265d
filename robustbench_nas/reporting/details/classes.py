"""Robust accuracy for each class, and what attacked images are taken for."""

from statistics import fmean

import numpy as np

from robustbench_nas.core.manifest import SeedRun
from robustbench_nas.reporting.details.evaluated import EvaluatedRow, once, over_seeds
from robustbench_nas.reporting.details.table import DetailRow, DetailTable, Quantity
from robustbench_nas.reporting.results.statistic import Missing
from robustbench_nas.reporting.tables.legend import heading

_MOST_SHOWN, _MOST_IN_A_MATRIX = 20, 100
_WORST, _BALANCED = "Worst class", "Balanced"

_Answers = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Each image's label, the model's answer under attack, and whether it is robust."""


def class_table(rows: list[EvaluatedRow]) -> DetailTable:
    wanted = once(rows, lambda row: (row.row.per_class or row.group.images.is_unequal) and row.is_attacked)
    found = list(map(_row, wanted))
    classes = dict.fromkeys(
        title for row in found for title in row.values if title not in (_WORST, _BALANCED)
    )
    is_shown = len(classes) <= _MOST_SHOWN
    return DetailTable(
        name="classes",
        title="Robust accuracy by class",
        columns=(
            Quantity(title=_WORST),
            Quantity(title=_BALANCED),
            *(Quantity(title=title, shown=is_shown) for title in classes),
        ),
        rows=tuple(found),
        notes=(
            "Worst-case accuracy in percent. A class has few images, so its result is rough.",
            "Balanced is the mean over the classes.",
            *["Every class is in the CSV file."] * (not is_shown),
        ),
    )


def _row(row: EvaluatedRow) -> DetailRow:
    seeds = {run.seed: _answers(row, run) for run in {run.model: run for run in row.row.runs}.values()}
    names = row.group.images.class_names
    values = {
        seed: found if isinstance(found, Missing) else _accuracies(found, names)
        for seed, found in seeds.items()
    }
    return DetailRow(
        section=heading(row.setting),
        name=row.name,
        values=over_seeds(values, _WORST),
        warnings=row.warnings,
        class_names=names,
        confusion=_confusion([found for found in seeds.values() if not isinstance(found, Missing)]),
    )


def _answers(row: EvaluatedRow, run: SeedRun) -> _Answers | Missing:
    """Reads the answers. That for a broken image is the one under the first attack that broke it."""
    keys, stages = row.outcomes(run), []
    for key in keys:
        if isinstance(arrays := row.arrays(key), Missing):
            return arrays
        stages.append(arrays)
    predicted, robust = stages[0]["predicted"], np.ones(len(stages[0]["label"]), bool)
    for arrays, outcome in zip(stages, row.results.outcomes(keys), strict=True):
        predicted, robust = np.where(robust, arrays["predicted"], predicted), robust & np.array(outcome.flags)
    return stages[0]["label"], predicted, robust


def _accuracies(answers: _Answers, names: tuple[str, ...]) -> dict[str, float]:
    labels, _, robust = answers
    by_class = {_title(label, names): float(robust[labels == label].mean()) for label in np.unique(labels)}
    return {_WORST: min(by_class.values()), _BALANCED: fmean(by_class.values()), **by_class}


def _title(label: int, names: tuple[str, ...]) -> str:
    """Names a class's column. A name that another column has too gets its label."""
    if not (name := names[label] if label < len(names) else ""):
        return str(label)
    return name if (*names, _WORST, _BALANCED).count(name) == 1 else f"{name} ({label})"


def _confusion(seeds: list[_Answers]) -> tuple[tuple[int, ...], ...] | None:
    classes = 1 + max((int(max(labels.max(), predicted.max())) for labels, predicted, _ in seeds), default=-1)
    if not 0 < classes <= _MOST_IN_A_MATRIX:
        return None
    counts = sum(
        np.bincount(labels * classes + predicted, minlength=classes**2) for labels, predicted, _ in seeds
    )
    return tuple(map(tuple, np.reshape(counts, (classes, classes)).tolist()))
