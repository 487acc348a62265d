"""How well scores agree with the outcome of proper trainings. In both, higher is better."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from robustbench_nas.core.uncertainty import CONFIDENCE

_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


def rank_correlation(scores: Sequence[float], truth: Sequence[float]) -> float | None:
    """Returns kendall's tau-b. It is None if either side is constant."""
    from scipy.stats import kendalltau  # It is slow to import.

    if len(set(scores)) < 2 or len(set(truth)) < 2:
        return None
    return float(kendalltau(scores, truth).statistic)


def correlation_interval(tau: float, networks: int) -> tuple[float, float]:
    """Applies Fisher's transformation, with tau's variance from Fieller, Hartley and Pearson (1957)."""
    # A perfect order is taken for one that is half a swap short, or its interval would have no width.
    limit = 1 - 2 / (networks * (networks - 1))
    centre, margin = math.atanh(max(-limit, min(tau, limit))), _Z * math.sqrt(0.437 / (networks - 4))
    return min(tau, math.tanh(centre - margin)), max(tau, math.tanh(centre + margin))


def noise_ceiling(outcomes: Sequence[Sequence[float]]) -> float | None:
    """Returns the tau that a scorer which knew each network's true merit would get against the means of these
    seeds.

    It takes merit and noise to be normal on some scale, and is None with one seed.
    """
    from scipy.stats import norm, rankdata  # They are slow to import.

    if (seeds := min(map(len, outcomes))) < 2:
        return None
    # Like tau, it reads only each seed's ranks. One far outlier would otherwise make all noise look small.
    ranks = rankdata([row[:seeds] for row in outcomes], axis=0)
    table = norm.ppf(ranks / (len(outcomes) + 1))
    table -= table.mean(0)
    spread = table.mean(1).var(ddof=1)
    noise = table.var(1, ddof=1).sum() / (len(table) - 1) / seeds
    return 2 / math.pi * math.asin(math.sqrt(1 - noise / spread)) if spread > noise else 0.0


def regret(scores: Sequence[float], truth: Sequence[float], picks: int) -> float:
    """Returns how far the best of the `picks` top-scored networks is below the best. Ties are drawn."""
    score, merit = np.array(scores), np.array(truth, float)
    cut = np.sort(score)[-picks]
    sure, tied = merit[score > cut], np.sort(merit[score == cut])
    drawn = picks - len(sure)
    # This is the chance that each tied network, from the worst up, is the best of those drawn.
    chances = [math.comb(place, drawn - 1) / math.comb(len(tied), drawn) for place in range(len(tied))]
    return max(0.0, float(merit.max() - np.dot(chances, np.maximum(tied, sure.max(initial=-np.inf)))))
