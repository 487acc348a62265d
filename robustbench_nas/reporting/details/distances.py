"""Robust accuracy at every eps, from each image's smallest perturbation."""

import numpy as np

from robustbench_nas.core.warning_codes import Code
from robustbench_nas.reporting.details.evaluated import Arrays, EvaluatedRow
from robustbench_nas.reporting.details.table import Curve, DetailRow

_MOST_POINTS = 400
_CLEAR_LEAD = 0.01


def with_curve(
    line: DetailRow, distances: np.ndarray, row: EvaluatedRow, rows: list[EvaluatedRow]
) -> DetailRow:
    """Adds the curve of accuracy over eps, with the attacks on the same models in `rows` as its checks."""
    checks = sorted(
        {
            (other.setting.threat.eps, other.worst_case.mean)
            for other in rows
            if (other.models, other.setting.test_set) == (row.models, row.setting.test_set)
            and other.setting.threat.with_eps(0) == row.setting.threat.with_eps(0)
            and other.is_attacked
            and other.worst_case.mean is not None
        }
    )
    beaten = (
        Code.DISTANCES_WIN(
            f"At eps {eps:.4g} the distances leave only {left:.1%}, so the attacks there overstate "
            "robustness."
        )
        for eps, accuracy in checks
        if (left := float((distances > eps).mean())) < accuracy - _CLEAR_LEAD - 1 / len(distances)
    )
    return line.model_copy(update={"curve": _curve(distances, checks), "warnings": (*line.warnings, *beaten)})


def with_radii(line: DetailRow, arrays: list[Arrays]) -> DetailRow:
    """Adds the curve of proved accuracy over radii, and the one that more copies could not pass."""
    proved, possible = (
        np.concatenate([one[name] for one in arrays]) for name in ("radius", "largest_radius")
    )
    x = np.linspace(0, proved.max(), _MOST_POINTS)
    y, upper = ((radii > x[:, None]).mean(1).tolist() for radii in (proved, possible))
    return line.model_copy(update={"curve": Curve(x=tuple(x.tolist()), y=y, upper=upper)})


def _curve(distances: np.ndarray, checks: list[tuple[float, float]]) -> Curve:
    steps = np.unique(np.append(distances[np.isfinite(distances)], 0))
    steps = steps[np.linspace(0, len(steps) - 1, min(len(steps), _MOST_POINTS)).round().astype(int)]
    left = 1 - np.searchsorted(np.sort(distances), steps, side="right") / len(distances)
    return Curve(x=tuple(steps.tolist()), y=tuple(left.tolist()), checks=tuple(checks))
