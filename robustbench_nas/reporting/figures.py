"""A reported number: its mean over seeds, and why any seed is missing."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Literal

from robustbench_nas.core.results import Caveat
from robustbench_nas.core.values import Frozen
from robustbench_nas.reporting.uncertainty import spread

Status = Literal["diverged", "failed", "not run"]
STATUSES: tuple[Status, ...] = ("diverged", "failed", "not run")


class Gap(Frozen):
    """Why a result is missing."""

    status: Status
    message: str | None = None


def most_telling(gaps: Iterable[Gap]) -> Gap:
    """A divergence before a failure, and either before work that hasn't run."""
    return min(gaps, key=lambda gap: STATUSES.index(gap.status), default=Gap(status="not run"))


class Figure(Frozen):
    mean: float | None
    """None if no seed is done."""
    sd: float | None
    seeds: int
    """How many seeds are in the mean."""
    missing: tuple[Gap, ...]
    """One for each seed that is not."""
    warnings: tuple[Caveat, ...]

    @classmethod
    def over(cls, seeds: Sequence[float | Gap], warnings: Iterable[Caveat] = ()) -> "Figure":
        values = [seed for seed in seeds if not isinstance(seed, Gap)]
        return cls(
            mean=fmean(values) if values else None,
            sd=spread(values),
            seeds=len(values),
            missing=tuple(seed for seed in seeds if isinstance(seed, Gap)),
            warnings=distinct(warnings),
        )

    @property
    def planned(self) -> int:
        return self.seeds + len(self.missing)

    @property
    def status(self) -> Status:
        """What stands in the place of a missing mean."""
        return most_telling(self.missing).status


def distinct(warnings: Iterable[Caveat]) -> tuple[Caveat, ...]:
    return tuple(dict.fromkeys(warnings))
