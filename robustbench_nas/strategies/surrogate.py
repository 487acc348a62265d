"""Our own strategy: one model of all trials so far chooses the next trial and prunes."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
from threadpoolctl import ThreadpoolController

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.values import Count, derive_seed
from robustbench_nas.strategies.protocol import Choice
from robustbench_nas.strategies.reward_model import RewardModel
from robustbench_nas.strategies.schedule import abandit_trials, balanced_round

# The model's cost grows with the cube of the trials.
MAX_TRIALS = 1000
MAX_OPTIONS_IN_ALL = 5000
_CANDIDATES = 8
_OPTIMISM = 2.0
_FINALISTS = 3
_THREAD_POOLS = ThreadpoolController()


def _one_thread() -> AbstractContextManager[object]:
    """Small matrices gain nothing from threads, and a replay must round as the first run did."""
    return _THREAD_POOLS.limit(limits=1, user_api="blas")


class Surrogate:
    """Thompson sampling from a Gaussian process that allows for noise, interactions and rising rewards."""

    def __init__(self, choices: Sequence[int], budget: int | None, seed: int, *, repeats: Count = 3) -> None:
        self.trials = budget or abandit_trials(choices, repeats)
        if self.trials > MAX_TRIALS or sum(choices) > MAX_OPTIONS_IN_ALL:
            raise InputError(
                f"The strategy 'surrogate' takes at most {MAX_TRIALS} trials and {MAX_OPTIONS_IN_ALL} "
                f"options in all, not {self.trials} and {sum(choices)}. Ask for fewer, or use 'evolution'."
            )
        self._choices = choices
        self._rng = np.random.default_rng(derive_seed(seed, "surrogate"))
        # Every option gets a fair start, and the steepest part of the learning curve passes.
        rounds = 2 if self.trials >= 5 * max(choices) else 1
        self._opening = [choice for _ in range(rounds) for choice in balanced_round(choices, self._rng)]
        self._tried: list[Choice] = []
        with _one_thread():
            self._model = RewardModel(choices, self.trials)

    def ask(self) -> Choice:
        if len(self._tried) < len(self._opening):
            return self._opening[len(self._tried)]
        with _one_thread():
            means, deviations = map(self._by_decision, self._model.effects())
            picks = [self._sample_options(*effect) for effect in zip(means, deviations, strict=True)]
            candidates = np.transpose(picks)
            bounds = self._model.mean(candidates) + _OPTIMISM * self._model.uncertainty(candidates)
        return tuple(candidates[bounds.argmax()].tolist())

    def tell(self, choice: Choice, reward: float) -> None:
        self._tried.append(choice)
        with _one_thread():
            self._model.observe(choice, reward)

    def recommend(self) -> Choice:
        """A local maximum of the predicted reward. It need not have been tried."""
        with _one_thread():
            each_best = [means.argmax() for means in self._by_decision(self._model.effects()[0])]
            starts = np.array([*self._tried, each_best])
            return tuple(self._climb(starts[self._model.mean(starts).argmax()]).tolist())

    def scores(self) -> list[float]:
        best = self._model.starts + self.recommend()
        with _one_thread():
            return self._model.effects()[0][best].tolist()

    def _by_decision(self, per_option: np.ndarray) -> list[np.ndarray]:
        return np.split(per_option, self._model.starts[1:])

    def _sample_options(self, means: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        """One decision's option in each candidate.

        Ever fewer options compete as the budget is spent. They are ranked anew each time, so one that
        was pruned comes back if the others disappoint.
        """
        pruned = math.floor(max(len(means) - _FINALISTS, 0) * len(self._tried) / self.trials)
        alive = np.lexsort((self._rng.random(len(means)), means + deviations))[pruned:]
        draws = means[alive] + deviations[alive] * self._rng.standard_normal((_CANDIDATES, len(alive)))
        return alive[draws.argmax(axis=1)]

    def _climb(self, choice: np.ndarray) -> np.ndarray:
        improved = True
        while improved:
            improved = False
            for decision, options in enumerate(self._choices):
                neighbours = np.tile(choice, (options, 1))
                neighbours[:, decision] = range(options)
                means = self._model.mean(neighbours)
                if means.max() > means[choice[decision]] + 1e-9:
                    choice, improved = neighbours[means.argmax()], True
        return choice
