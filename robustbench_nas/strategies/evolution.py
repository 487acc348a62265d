"""Regularised evolution (Real et al. 2019): mutate a tournament's winner, and retire the oldest."""

from collections.abc import Sequence

import numpy as np

from robustbench_nas.core.values import Count, derive_seed
from robustbench_nas.strategies.best_seen import BestSeen
from robustbench_nas.strategies.protocol import Choice


class RegularisedEvolution(BestSeen):
    """Regularised evolution, with a population small enough for a search of a few dozen trials."""

    def __init__(
        self,
        choices: Sequence[int],
        budget: int | None,
        seed: int,
        *,
        repeats: Count = 3,
        population: Count = 10,
        tournament: Count = 3,
    ) -> None:
        super().__init__(choices, budget, repeats)
        self._population = population
        self._tournament = min(tournament, population)
        self._mutable = np.flatnonzero(np.array(choices) > 1)
        self._rng = np.random.default_rng(derive_seed(seed, "evolution"))

    def ask(self) -> Choice:
        if len(self._history) < self._population or not self._mutable.size:
            return tuple(self._rng.integers(self._choices).tolist())
        living = self._history[-self._population :]
        entrants = self._rng.choice(self._population, self._tournament, replace=False)
        child = list(max((living[index] for index in entrants), key=lambda trial: trial[1])[0])
        decision = self._rng.choice(self._mutable)
        options = self._choices[decision]
        child[decision] = (child[decision] + int(self._rng.integers(1, options))) % options
        return tuple(child)
