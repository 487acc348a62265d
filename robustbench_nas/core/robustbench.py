"""RobustBench's published leaderboards, and where a measured model would stand on one."""

import csv
import math
from functools import cache

from robustbench_nas.core.manifest import ImageSet
from robustbench_nas.core.shipped import shipped
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import Frozen, Number

DATE = "2025-03-31"
AUTOATTACK = "autoattack"
STRONG_ATTACKS = (AUTOATTACK, "cascade")
"""A model gets a place only if it has faced one. Any weaker attack would flatter it."""


class Entry(Frozen):
    """Accuracies are percentages."""

    dataset: str
    norm: str
    name: str
    eps: Number
    clean: float
    robust: float
    extra_data: bool
    layout: str
    normalisation: str
    drive_id: str


@cache
def entries() -> tuple[Entry, ...]:
    lines = (shipped("benchmarks") / "robustbench.csv").read_text(encoding="utf-8").splitlines()
    return tuple(
        map(Entry.model_validate, csv.DictReader(line for line in lines if not line.startswith("#")))
    )


class Placing(Frozen):
    places: tuple[int, int]
    """The best and the worst that the model could take."""
    rivals: int
    """How many models that leaderboard has."""
    is_estimate: bool
    date: str = DATE

    def __str__(self) -> str:
        return "about " * self.is_estimate + "–".join(map(str, dict.fromkeys(self.places)))

    @property
    def source(self) -> str:
        return f"the {self.rivals} models that RobustBench (Croce et al. 2021) listed on {self.date}"


WHY_AN_ESTIMATE = (
    "A place is firm only for one model under autoattack, on all official images and at the official ε."
)


def placing(
    images: ImageSet,
    threat: ThreatModel,
    accuracy: float,
    interval: tuple[float, float],
    *,
    is_standard: bool,
) -> Placing | None:
    """None outside RobustBench's settings. `is_standard` says that one model faced AutoAttack."""
    rivals = [
        entry for entry in entries() if (entry.dataset, entry.norm) == (images.leaderboard, threat.norm)
    ]
    # Its leaderboard at 8/255 also has models that were attacked at 0.031.
    if threat.smoothing or not any(math.isclose(entry.eps, threat.eps, rel_tol=1e-3) for entry in rivals):
        return None
    is_firm = (
        is_standard and images.is_official and math.isclose(threat.eps, max(entry.eps for entry in rivals))
    )
    worst, best = (
        1 + sum(entry.robust > round(100 * end, 6) for entry in rivals)
        for end in ((accuracy,) * 2 if is_firm else interval)
    )
    return Placing(places=(best, worst), rivals=len(rivals), is_estimate=not is_firm)
