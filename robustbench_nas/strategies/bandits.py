"""ABanditNAS's three bandits (Chen et al. 2020, section 3.4). They differ in how they sample and prune.

Every decision (an edge) is a bandit of its own, and all get the same reward. Arrays are decisions by
options, padded where a decision has fewer options than the largest.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field
from scipy.special import softmax

from robustbench_nas.core.values import Count, Fraction, Positive, derive_seed
from robustbench_nas.strategies.protocol import Choice
from robustbench_nas.strategies.schedule import abandit_trials, balanced_round

Smoothing = Annotated[Fraction, Field(gt=0)]
RewardScale = Annotated[Positive, Field(le=1e6)]
Sampling = Literal["standardised", "softmax", "argmax"]


@dataclass
class Bandit(ABC):
    """Algorithm 1, but for the rules that sample and prune."""

    choices: Sequence[int]
    budget: int | None
    seed: int
    _: KW_ONLY
    repeats: Count = 3
    smoothing: Smoothing = 0.7
    reward_scale: RewardScale = 100

    def __post_init__(self) -> None:
        choices = self.choices
        self._rng = np.random.default_rng(derive_seed(self.seed, "bandit"))
        self._most = max(choices)  # K
        self._decisions = np.arange(len(choices))
        self.alive = np.arange(self._most) < np.array(choices)[:, None]  # Ω
        self._performance = np.zeros(self.alive.shape)  # m, as a fraction
        self._pulls = np.zeros(self.alive.shape, dtype=int)  # n
        self._samples = 0  # N
        self._first_trials = balanced_round(choices, self._rng)
        # Drawn once, so that asking for a recommendation never moves the generator.
        self._tie_order = self._rng.random(self.alive.shape)

    @property
    def trials(self) -> int:
        """The trials of as many rounds as pruning takes, of which none gets shorter."""
        return self.budget or self._most + (self._most - 1) * self._most * self.repeats

    @abstractmethod
    def probabilities(self) -> np.ndarray:
        """Returns the chance that each option is sampled next."""

    def lower_bounds(self) -> np.ndarray:
        """Computes the lower confidence bounds of Eq. 3."""
        return self.reward_scale * self._performance - self._bonus()

    def upper_bounds(self) -> np.ndarray:
        """Computes the upper confidence bounds of Eq. 6."""
        return self.reward_scale * self._performance + self._bonus()

    def ask(self) -> Choice:
        if self._first_trials:
            return self._first_trials[0]
        cumulative = self.probabilities().cumsum(axis=1)
        draws = self._rng.random((len(cumulative), 1)) * cumulative[:, -1:]
        return tuple((cumulative > draws).argmax(axis=1).tolist())

    def tell(self, choice: Choice, reward: float) -> None:
        pulled = (self._decisions, np.array(choice))
        smoothed = (1 - self.smoothing) * self._performance[pulled] + self.smoothing * reward  # Eq. 5
        self._performance[pulled] = np.where(self._pulls[pulled] > 0, smoothed, reward)
        self._pulls[pulled] += 1
        self._samples += 1
        del self._first_trials[:1]

    def recommend(self) -> Choice:
        tried = self.alive & (self._pulls > 0)
        return tuple(_highest(self._performance, tried, self._tie_order).tolist())

    def scores(self) -> list[float]:
        return self._performance[self._decisions, np.array(self.recommend())].tolist()

    def _bonus(self) -> np.ndarray:
        # Only padding has no pulls once the first trials are done.
        return np.sqrt(2 * np.log(self._samples) / np.maximum(self._pulls, 1))

    def _softmax(self, logits: np.ndarray) -> np.ndarray:
        return softmax(np.where(self.alive, logits, -np.inf), axis=1)


@dataclass(kw_only=True)
class _Pruning(Bandit):
    """After each round, every decision loses the option with the lowest upper bound."""

    reset_counts: bool = False
    _in_round = 0  # c

    @property
    def trials(self) -> int:
        whole = abandit_trials(self.choices, self.repeats)
        return min(whole, self.budget or whole)

    def tell(self, choice: Choice, reward: float) -> None:
        if not self._first_trials:
            self._in_round += 1
        super().tell(choice, reward)
        if self._in_round == self._most * self.repeats:
            self._prune()

    def _prune(self) -> None:
        """Prunes by Eq. 7. A decision with fewer than K options waits until K comes down to it."""
        worst = _highest(-self.upper_bounds(), self.alive, self._rng.random(self.alive.shape))
        due = self.alive.sum(axis=1) == self._most
        self.alive[due, worst[due]] = False
        self._most -= 1
        self._in_round = 0
        if self.reset_counts:
            self._pulls = self.alive.astype(int)
            self._samples = self._most


class ABandit(_Pruning):
    """The paper's anti-bandit: samples by the lower confidence bound and prunes by the upper one."""

    def probabilities(self) -> np.ndarray:
        """Computes the sampling probabilities of Eq. 4."""
        return self._softmax(-self.lower_bounds())


@dataclass(kw_only=True)
class UCBNAS(Bandit):
    """The conventional bandit: samples by the upper confidence bound and never prunes."""

    sampling: Sampling = "standardised"

    def probabilities(self) -> np.ndarray:
        bounds = self.upper_bounds()
        if self.sampling == "argmax":
            best = _maxima(bounds, self.alive)
            return best / best.sum(axis=1, keepdims=True)
        if self.sampling == "standardised":
            spread = bounds.std(axis=1, where=self.alive, keepdims=True)
            bounds = bounds / np.where(spread > 0, spread, 1)
        return self._softmax(bounds)


@dataclass
class UCBNASPruning(UCBNAS, _Pruning):
    """Samples like UCBNAS and prunes like ABandit."""


def _maxima(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    return among & (values == values.max(axis=1, where=among, initial=-np.inf, keepdims=True))


def _highest(values: np.ndarray, among: np.ndarray, tie_order: np.ndarray) -> np.ndarray:
    return np.where(_maxima(values, among), tie_order, -1).argmax(axis=1)
