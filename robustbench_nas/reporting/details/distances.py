"""Robust accuracy at every eps, from each image's smallest perturbation."""

import numpy as np

from robustbench_nas.core.caveats import Code
from robustbench_nas.core.results import Caveat
from robustbench_nas.reporting.details.judged import JudgedRow, over_seeds
from robustbench_nas.reporting.details.table import Curve, DetailRow, DetailTable, Quantity
from robustbench_nas.reporting.results.statistic import Missing, distinct
from robustbench_nas.reporting.tables.legend import heading

_ALL, _CORRECT = "Median distance", "Median of correct images"
_MOST_POINTS = 400
_CLEAR_LEAD = 0.01


def distance_table(rows: list[JudgedRow]) -> DetailTable:
    by_stages: dict[tuple[str | None, ...], list[JudgedRow]] = {}
    for row in rows:
        if any(keys := tuple(run.distances for run in row.row.runs)):
            by_stages.setdefault(keys, []).append(row)
    return DetailTable(
        name="distances",
        title="The smallest perturbations found",
        columns=(Quantity(title=_ALL, unit="distance"), Quantity(title=_CORRECT, unit="distance")),
        rows=tuple(_row(same[0], same, rows) for same in by_stages.values()),
        notes=(
            "Each was checked on the model, so unless that is random no true distance is larger.",
            "An image that is misclassified when clean has the distance 0.",
        ),
    )


def _row(row: JudgedRow, same: list[JudgedRow], rows: list[JudgedRow]) -> DetailRow:
    keys = {run.seed: run.distances for run in row.row.runs if run.distances}
    seeds = {seed: row.arrays(key) for seed, key in keys.items()}
    done = {seed: found["distance"] for seed, found in seeds.items() if not isinstance(found, Missing)}
    values = {
        seed: found if isinstance(found, Missing) else _medians(done[seed]) for seed, found in seeds.items()
    }
    checks = {
        (other.setting.threat.eps, other.worst_case.mean)
        for other in rows
        if (other.models, other.setting.test_set) == (row.models, row.setting.test_set)
        and other.setting.threat.norm == row.setting.threat.norm
        and other.is_attacked
        and other.worst_case.mean is not None
    }
    own = [warning for key in keys.values() for warning in row.results.warnings(key)]
    distances = np.concatenate(list(done.values())) if done else np.empty(0)
    own += [
        _beaten(eps, left)
        for eps, accuracy in sorted(checks)
        if done and (left := float((distances > eps).mean())) < accuracy - _CLEAR_LEAD - 1 / len(distances)
    ]
    return DetailRow(
        section=heading(row.setting, with_eps=False),
        name=row.name,
        values=over_seeds(values, _ALL),
        warnings=distinct([*own, *(warning for other in same for warning in other.warnings)]),
        curve=_curve(distances, sorted(checks)) if done else None,
    )


def _beaten(eps: float, left: float) -> Caveat:
    message = (
        f"At eps {eps:.4g} the distances leave only {left:.1%}, so the attacks there overstate robustness."
    )
    return Code.DISTANCES_WIN(message)


def _medians(distances: np.ndarray) -> dict[str, float]:
    sets = {_ALL: distances, _CORRECT: distances[distances > 0]}
    medians = {title: float(np.median(values)) for title, values in sets.items() if len(values)}
    return {title: median for title, median in medians.items() if np.isfinite(median)}


def _curve(distances: np.ndarray, checks: list[tuple[float, float]]) -> Curve:
    steps = np.unique(np.append(distances[np.isfinite(distances)], 0))
    steps = steps[np.linspace(0, len(steps) - 1, min(len(steps), _MOST_POINTS)).round().astype(int)]
    left = 1 - np.searchsorted(np.sort(distances), steps, side="right") / len(distances)
    return Curve(x=tuple(steps.tolist()), y=tuple(left.tolist()), checks=tuple(checks))
