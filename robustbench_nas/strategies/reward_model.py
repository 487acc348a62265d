"""A Gaussian process that splits rewards into what the choices earned, a trend in time, and noise."""

from collections.abc import Sequence

import numpy as np

from robustbench_nas.strategies.protocol import Choice

# Each term's variance before any data, in units of the rewards' variance.
_EXPECTED = {
    "options": 0.25,  # Each option of each decision has its own effect.
    "kinds": 0.08,  # An option has a like effect on all decisions: an op is the same on every edge.
    "pairs": 0.2,
    "larger groups": 0.3,
    "learning curve": 0.02,
    "drift": 0.004,
    "noise": 0.02,
}
_PRIOR_STRENGTH = 0.25
_OFFSET_VARIANCE = 4.0
# Both as fractions of the whole search.
_LEARNING_TIMES = np.array([0.05, 0.15, 0.4, 1.2])
_DRIFT_TIME = 0.15


class RewardModel:
    """Predicts rewards from choices.

    Predictions leave the trend out, and are in standard deviations of the rewards seen.

    Options are numbered through all decisions: those of decision d begin at `starts[d]`.
    """

    def __init__(self, choices: Sequence[int], trials: int) -> None:
        counts = np.array(choices)
        self.starts = counts.cumsum() - counts
        self._siblings = np.repeat(counts, counts)
        self._scale = np.sqrt(self._siblings / np.maximum(self._siblings - 1, 1) / max((counts > 1).sum(), 1))
        # Options are of a kind if they have the same index in decisions of the same size.
        index = np.arange(counts.sum()) - np.repeat(self.starts, counts)
        kind = np.unique(self._siblings * counts.max() + index, return_inverse=True)[1]
        self._kinds = np.eye(kind.max() + 1)[kind]
        self._trends = _trend_kernels(trials)
        self._variances = np.array(list(_EXPECTED.values()))
        self._seen = np.empty((0, counts.sum()))
        self._rewards: list[float] = []

    def observe(self, choice: Choice, reward: float) -> None:
        # The variances carry over from trial to trial, so two steps each time keep up with the data.
        self.observe_all([choice], [reward], steps=2)

    def observe_all(self, choices: Sequence[Choice], rewards: Sequence[float], steps: int) -> None:
        self._seen = np.vstack([self._seen, self._encode(np.array(choices))])
        self._rewards += rewards
        count = len(self._rewards)
        targets = (np.array(self._rewards) - np.mean(self._rewards)) / max(np.std(self._rewards), 1e-6)
        kernels = np.array([*self._kernels(self._seen), *self._trends[:, :count, :count], np.eye(count)])
        self._condition(kernels, targets)
        for _ in range(steps):
            self._improve_variances(kernels)
            self._condition(kernels, targets)
        self._among_seen = self._covariance(kernels[:4])

    def best_trial(self) -> int:
        return int((self._among_seen @ self._weights).argmax())

    def bound(self, candidates: np.ndarray, deviations: float) -> np.ndarray:
        """Returns each candidate's predicted reward, plus so many standard deviations.

        The deviation is that of its lead over the average trial: its own would mostly be doubt about the
        trend, which no choice affects.
        """
        codes = self._encode(candidates)
        own, shared, pairs, groups = self._variances[:4]
        to_seen, to_average = self._covariance(self._kernels(codes)), self._among_seen.mean(axis=0)
        prior = own + shared * np.square(codes @ self._kinds).sum(axis=1) + pairs + groups
        doubt = self._deviation(prior - 2 * to_seen.mean(axis=1) + to_average.mean(), to_seen - to_average)
        return to_seen @ self._weights + deviations * doubt

    def effects(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the mean and deviation of what each option adds, against its decision's average."""
        own, shared = self._variances[:2]
        to_seen = ((own * self._seen + shared * self._seen @ self._kinds @ self._kinds.T) * self._scale).T
        prior = (own + shared) * self._scale**2 * (1 - 1 / self._siblings)
        return to_seen @ self._weights, self._deviation(prior, to_seen)

    def pooled_effects(self, mixtures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the mean and deviation of each row of `mixtures`, which weighs the options' effects."""
        sizes = self._siblings[self.starts]
        averages = np.repeat(np.add.reduceat(mixtures, self.starts, axis=1) / sizes, sizes, axis=1)
        codes, (own, shared) = (mixtures - averages) * self._scale, self._variances[:2]
        to_seen = self._covariance(self._kernels(codes)[:2])
        prior = own * np.square(codes).sum(axis=1) + shared * np.square(codes @ self._kinds).sum(axis=1)
        return to_seen @ self._weights, self._deviation(prior, to_seen)

    def _encode(self, candidates: np.ndarray) -> np.ndarray:
        """Makes centred one-hot unit rows: a dot product is 1 for equal choices, 0 for unrelated ones."""
        one_hot = np.zeros((len(candidates), len(self._scale)))
        np.put_along_axis(one_hot, candidates + self.starts, 1, axis=1)
        return (one_hot - 1 / self._siblings) * self._scale

    def _kernels(self, codes: np.ndarray) -> np.ndarray:
        likeness = codes @ self._seen.T
        squared = likeness**2
        return np.array([likeness, codes @ self._kinds @ (self._seen @ self._kinds).T, squared, squared**2])

    def _covariance(self, kernels: np.ndarray) -> np.ndarray:
        """Returns the weighted sum of the first terms: four for the choices alone, or all."""
        return np.einsum("k,kij->ij", self._variances[: len(kernels)], kernels)

    def _deviation(self, prior: np.ndarray, to_seen: np.ndarray) -> np.ndarray:
        return np.sqrt(np.maximum(prior - (to_seen @ self._precision * to_seen).sum(axis=1), 0))

    def _condition(self, kernels: np.ndarray, targets: np.ndarray) -> None:
        self._precision = np.linalg.inv(self._covariance(kernels) + _OFFSET_VARIANCE)
        self._weights = self._precision @ targets

    def _improve_variances(self, kernels: np.ndarray) -> None:
        """Takes a minorise-maximise step on the marginal likelihood. A prior keeps variances positive."""
        expected = np.array(list(_EXPECTED.values()))
        fit = self._variances**2 * (kernels @ self._weights @ self._weights) + _PRIOR_STRENGTH * expected
        cost = np.einsum("kij,ij->k", kernels, self._precision) + _PRIOR_STRENGTH / expected
        self._variances = np.sqrt(fit / cost)


def _trend_kernels(trials: int) -> np.ndarray:
    time = np.arange(trials)[:, None] / trials
    curves = np.exp(-time / _LEARNING_TIMES)
    curves -= curves.mean(axis=0)
    learning = curves @ curves.T
    drift = np.exp(-0.5 * ((time - time.T) / _DRIFT_TIME) ** 2)
    return np.array([learning / (learning.diagonal().mean() or 1), drift])
