"""The control: uniform choices, and the best one seen."""

from collections.abc import Sequence

import numpy as np

from robustbench_nas.core.values import Count, derive_seed
from robustbench_nas.strategies.protocol import Choice
from robustbench_nas.strategies.schedule import abandit_trials


class BestSeen:
    """The base of strategies that recommend the trial with the highest reward."""

    def __init__(self, choices: Sequence[int], budget: int | None, repeats: int) -> None:
        self.trials = budget or abandit_trials(choices, repeats)
        self._choices = tuple(choices)
        self._history: list[tuple[Choice, float]] = []

    def tell(self, choice: Choice, reward: float) -> None:
        self._history.append((choice, reward))

    def recommend(self) -> Choice:
        return max(self._history, key=lambda trial: trial[1])[0]


class RandomSearch(BestSeen):
    """Uniform random search, the control for every other strategy."""

    def __init__(self, choices: Sequence[int], budget: int | None, seed: int, *, repeats: Count = 3) -> None:
        super().__init__(choices, budget, repeats)
        self._rng = np.random.default_rng(derive_seed(seed, "random"))

    def ask(self) -> Choice:
        return tuple(self._rng.integers(self._choices).tolist())
