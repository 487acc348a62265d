"""The control: uniform choices, and the best one seen."""

from collections.abc import Sequence

import numpy as np

from robustbench_nas.core.values import Count, derive_seed
from robustbench_nas.strategies.best_seen import BestSeen
from robustbench_nas.strategies.protocol import Choice


class RandomSearch(BestSeen):
    """Uniform random search, the control for every other strategy."""

    def __init__(self, choices: Sequence[int], budget: int | None, seed: int, *, repeats: Count = 3) -> None:
        super().__init__(choices, budget, repeats)
        self._rng = np.random.default_rng(derive_seed(seed, "random"))

    def ask(self) -> Choice:
        return tuple(self._rng.integers(self._choices).tolist())
