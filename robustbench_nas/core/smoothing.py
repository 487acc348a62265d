"""Randomised smoothing (Cohen et al. 2019), and when the votes of an image's noisy copies have decided it."""

from collections.abc import Iterable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from robustbench_nas.core.values import Frozen

LOOKS = tuple(2**power for power in range(5, 18))
"""The numbers of copies after which a certificate is tried. Each look gets an equal part of the error."""
VOTING_LOOKS = LOOKS[:10]
_GIVING_UP = 0.01  # Giving up too early loses a certificate, but never gives a false one.
_NORMAL = NormalDist()


class Certificate(NamedTuple):
    radius: float
    """The smoothed classifier is right within this L2 distance. It is 0 if nothing is proved."""
    largest_radius: float
    """No number of copies would prove more than this."""
    copies: int
    proved: bool


class Smoothing(Frozen):
    """The classifier that gives a model's commonest answer under Gaussian noise, which is not clipped."""

    sigma: float
    confidence: float = 0.999
    """Each statement about an image holds with this probability, over all its looks together."""

    def __str__(self) -> str:
        return f"smoothed with sigma {self.sigma:g} at {100 * self.confidence:g}% confidence"

    def needed(self, eps: float) -> float:
        """Returns the probability of the right answer under noise that proves the radius `eps`."""
        return _NORMAL.cdf(eps / self.sigma)

    @property
    def reach(self) -> float:
        """The radius that is proved if every copy is classified correctly."""
        return self._radius(_lower_bound(LOOKS[-1], LOOKS[-1], (1 - self.confidence) / len(LOOKS)))

    def certificate(self, tallies: Iterable[np.ndarray], label: int, eps: float) -> Certificate:
        """Reads each look's votes, by class, until the radius `eps` is proved or out of reach.

        The bounds of all looks hold together, so the result holds for every radius, wherever it stopped.
        """
        level, needed = (1 - self.confidence) / len(LOOKS), self.needed(eps)
        lower, upper = 0.0, 1.0
        for votes in tallies:
            right, copies = int(votes[label]), int(votes.sum())
            lower = max(lower, _lower_bound(right, copies, level))
            upper = min(upper, 1 - _lower_bound(copies - right, copies, level))
            hoped = 1 - _lower_bound(copies - right, copies, _GIVING_UP)
            if lower > needed or _lower_bound(hoped * LOOKS[-1], LOOKS[-1], level) <= needed:
                break
        return Certificate(self._radius(lower), self._radius(max(lower, upper)), copies, lower > needed)

    def verdict(self, tallies: Iterable[np.ndarray], label: int) -> tuple[bool | None, np.ndarray]:
        """Reads votes until `label` is shown to lead or to trail. A tie gives None. The votes follow."""
        level = (1 - self.confidence) / len(VOTING_LOOKS)
        for votes in tallies:
            right, rival = int(votes[label]), int(np.delete(votes, label).max())
            if _lower_bound(right, right + rival, level) > 0.5:
                return True, votes
            # Any of the wrong classes could have been the lucky one.
            if _lower_bound(rival, right + rival, level / (len(votes) - 1)) > 0.5:
                return False, votes
        return None, votes

    def _radius(self, probability: float) -> float:
        return self.sigma * _NORMAL.inv_cdf(max(probability, 0.5)) if probability < 1 else float("inf")


def _lower_bound(hits: float, draws: int, level: float) -> float:
    """Returns the bound of Clopper and Pearson, which is too high with a probability of at most `level`."""
    from scipy.special import betaincinv  # Every command imports this file, and few need SciPy.

    return float(betaincinv(hits, draws - hits + 1, level)) if hits else 0.0
