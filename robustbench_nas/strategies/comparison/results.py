"""What a comparison found. Regrets are fractions, and every interval is Student's at 95% over seeds."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from scipy.special import stdtr, stdtrit

from robustbench_nas.core.values import Frozen
from robustbench_nas.strategies.comparison.search import Search

CONTROL = "random"


class Estimate(Frozen):
    mean: float
    low: float
    high: float


class Difference(Estimate):
    """One strategy's regret less another's, seed by seed."""

    p_value: float


class Standing(Frozen):
    regret: Estimate
    ratio_to_random: float | None
    """The regret over that of random search, or None if that has none."""
    gain: float
    """How far the recommendations got from the average architecture (0) to the best (1)."""
    against: dict[str, Difference]
    regret_by_seed: list[float]
    trials: float
    seconds_per_trial: float


class ProblemResult(Frozen):
    name: str
    choices: tuple[int, ...]
    budget: int
    standings: dict[str, Standing]
    curves: dict[str, dict[int, Estimate]]
    """Each strategy's regret after so many trials."""


class Comparison(Frozen):
    format: Literal[1] = 1
    seeds: list[int]
    noise: float
    problems: list[ProblemResult]
    overall: dict[str, Standing]
    """The standings by each seed's mean regret over the problems."""


def estimate(values: Sequence[float] | np.ndarray) -> Estimate:
    mean = float(np.mean(values))
    margin = stdtrit(len(values) - 1, 0.975) * _standard_error(values)
    return Estimate(mean=mean, low=mean - margin, high=mean + margin)


def paired_difference(regrets: np.ndarray, others: np.ndarray) -> Difference:
    differences = regrets - others
    interval, error = estimate(differences), _standard_error(differences)
    p_value = 2 * stdtr(len(differences) - 1, -abs(interval.mean) / error) if error else interval.mean == 0
    return Difference(**interval.model_dump(), p_value=float(p_value))


def standings(problems: Sequence[Mapping[str, Sequence[Search]]]) -> dict[str, Standing]:
    """Ranks the strategies. Each problem gives every strategy's searches, in the order of the seeds."""
    regrets = {
        name: np.mean([[search.regrets[-1] for search in problem[name]] for problem in problems], axis=0)
        for name in problems[0]
    }
    return {
        name: _standing(name, regrets, [search for problem in problems for search in problem[name]])
        for name in regrets
    }


def _standing(name: str, regrets: Mapping[str, np.ndarray], searches: Sequence[Search]) -> Standing:
    own, control = regrets[name], regrets[CONTROL].mean()
    trials = sum(search.trials for search in searches)
    return Standing(
        regret=estimate(own),
        ratio_to_random=own.mean() / control if control else None,
        gain=1 - own.mean() / np.mean([search.headroom for search in searches]),
        against={other: paired_difference(own, regrets[other]) for other in regrets if other != name},
        regret_by_seed=own.tolist(),
        trials=trials / len(searches),
        seconds_per_trial=sum(search.seconds for search in searches) / trials,
    )


def _standard_error(values: Sequence[float] | np.ndarray) -> float:
    return float(np.std(values, ddof=1) / np.sqrt(len(values)))
