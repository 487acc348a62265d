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
_OPENING_FRACTION = 0.4
# The fraction of the best trial's decisions that each candidate samples anew.
_RESAMPLED = np.array([*np.linspace(0.3, 0.7, 16), 1])
# With this many decisions an option is sampled from its posterior. With fewer, each must stray further
# for a trial to leave a local optimum.
_PLAIN_SAMPLING_AT = 54
_OPTIMISM = 2.0
_CAUTION = 0.7
_FINALISTS = 5
_THREAD_POOLS = ThreadpoolController()


def one_thread() -> AbstractContextManager[object]:
    """Small matrices gain nothing from threads, and a replay must round as the first run did."""
    return _THREAD_POOLS.limit(limits=1, user_api="blas")


class Surrogate:
    """Bayesian optimisation with a model that allows for noise, interactions and rising rewards."""

    def __init__(self, choices: Sequence[int], budget: int | None, seed: int, *, repeats: Count = 3) -> None:
        self.trials = budget or abandit_trials(choices, repeats)
        if self.trials > MAX_TRIALS or sum(choices) > MAX_OPTIONS_IN_ALL:
            raise InputError(
                f"The strategy 'surrogate' takes at most {MAX_TRIALS} trials and {MAX_OPTIONS_IN_ALL} "
                f"options in all, not {self.trials} and {sum(choices)}. Ask for fewer, or use 'evolution'."
            )
        self._choices = choices
        self._rng = np.random.default_rng(derive_seed(seed, "surrogate"))
        # A long opening finds the right region, trains every op alike and outlasts the steepest learning.
        rounds = max(1, round(_OPENING_FRACTION * self.trials / max(choices)))
        self._opening = [choice for _ in range(rounds) for choice in balanced_round(choices, self._rng)]
        self._tried: list[Choice] = []
        with one_thread():
            self._model = RewardModel(choices, self.trials)

    def ask(self) -> Choice:
        if len(self._tried) < len(self._opening):
            return self._opening[len(self._tried)]
        with one_thread():
            candidates = self._candidates()
            bounds = self._model.bound(candidates, _OPTIMISM)
        tried = set(self._tried)
        ranked = [tuple(choice) for choice in candidates[np.argsort(-bounds, kind="stable")].tolist()]
        return next((choice for choice in ranked if choice not in tried), ranked[0])

    def tell(self, choice: Choice, reward: float) -> None:
        self._tried.append(choice)
        with one_thread():
            self._model.observe(choice, reward)

    def recommend(self) -> Choice:
        """Returns a local maximum of a cautious prediction. It need not have been tried."""
        with one_thread():
            each_best = [means.argmax() for means in self._by_decision(self._model.effects()[0])]
            starts = np.array([*self._tried, each_best])
            return tuple(self._climb(starts[self._model.bound(starts, -_CAUTION).argmax()]).tolist())

    def scores(self) -> list[float]:
        best = self._model.starts + self.recommend()
        with one_thread():
            return self._model.effects()[0][best].tolist()

    def _by_decision(self, per_option: np.ndarray) -> list[np.ndarray]:
        return np.split(per_option, self._model.starts[1:])

    def _candidates(self) -> np.ndarray:
        """Crosses between the trial that the model likes best and options sampled from the model."""
        means, deviations = map(self._by_decision, self._model.effects())
        sampled = np.transpose([self._sample_options(*pair) for pair in zip(means, deviations, strict=True)])
        resampled = self._rng.random(sampled.shape) < _RESAMPLED[:, None]
        return np.where(resampled, sampled, self._tried[self._model.best_trial()])

    def _sample_options(self, means: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        """Returns one decision's option in each candidate.

        Ever fewer options compete as the budget is spent. They are ranked anew each time, so one that
        was pruned comes back if the others disappoint.
        """
        pruned = math.floor(max(len(means) - _FINALISTS, 0) * len(self._tried) / self.trials)
        alive = np.lexsort((self._rng.random(len(means)), means + deviations))[pruned:]
        spread = deviations[alive] * math.sqrt(_PLAIN_SAMPLING_AT / len(self._choices))
        draws = means[alive] + spread * self._rng.standard_normal((len(_RESAMPLED), len(alive)))
        return alive[draws.argmax(axis=1)]

    def _climb(self, choice: np.ndarray) -> np.ndarray:
        improved = True
        while improved:
            improved = False
            for decision, options in enumerate(self._choices):
                neighbours = np.tile(choice, (options, 1))
                neighbours[:, decision] = range(options)
                bounds = self._model.bound(neighbours, -_CAUTION)
                if bounds.max() > bounds[choice[decision]] + 1e-6:
                    choice, improved = neighbours[bounds.argmax()], True
        return choice
