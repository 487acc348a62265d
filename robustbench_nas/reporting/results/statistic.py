"""A reported number: its mean over seeds, and why any seed is missing."""

from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Literal

from pydantic import Field

from robustbench_nas.core.results import ResultWarning
from robustbench_nas.core.uncertainty import spread
from robustbench_nas.core.values import Frozen

Status = Literal["diverged", "failed", "not run", "no bounds"]
STATUSES: tuple[Status, ...] = ("diverged", "failed", "not run", "no bounds")


class Missing(Frozen):
    """Why a result is missing."""

    status: Status
    message: str | None = None
    seed: int | None = None


def most_telling(gaps: Iterable[Missing]) -> Missing:
    """Returns the reason to show: a divergence before a failure, and either before work that hasn't run."""
    return min(gaps, key=lambda gap: STATUSES.index(gap.status), default=Missing(status="not run"))


class Statistic(Frozen):
    mean: float | None
    """The mean over the seeds, or None if no seed is done."""
    sd: float | None
    seeds: int
    """How many seeds are in the mean."""
    missing: tuple[Missing, ...]
    """A reason for each seed that is not in the mean."""
    warnings: tuple[ResultWarning, ...]
    by_seed: dict[int, float]
    """The values that are in the mean."""
    warnings_by_seed: dict[int, tuple[ResultWarning, ...]] = Field(exclude=True)

    @classmethod
    def over(
        cls,
        seeds: Mapping[int, float | Missing],
        warnings: Mapping[int, tuple[ResultWarning, ...]] | None = None,
    ) -> "Statistic":
        done = {seed: value for seed, value in seeds.items() if not isinstance(value, Missing)}
        values, warnings = list(done.values()), warnings or {}
        return cls(
            mean=fmean(values) if values else None,
            sd=spread(values),
            seeds=len(values),
            missing=tuple(
                gap.model_copy(update={"seed": seed})
                for seed, gap in seeds.items()
                if isinstance(gap, Missing)
            ),
            warnings=distinct(warning for found in warnings.values() for warning in found),
            by_seed=done,
            warnings_by_seed=dict(warnings),
        )

    @classmethod
    def not_run(cls) -> "Statistic":
        """Stands for a number that no seed is planned to give."""
        return cls.over({}).model_copy(update={"missing": (Missing(status="not run"),)})

    @property
    def planned(self) -> int:
        return self.seeds + len(self.missing)

    @property
    def status(self) -> Status:
        """What stands in the place of a missing mean."""
        return most_telling(self.missing).status


def distinct(warnings: Iterable[ResultWarning]) -> tuple[ResultWarning, ...]:
    return tuple(dict.fromkeys(warnings))
