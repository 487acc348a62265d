"""One search of one problem, scored as it goes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from robustbench_nas.core.component import Component
from robustbench_nas.core.values import derive_seed
from robustbench_nas.strategies.comparison.problem import Problem
from robustbench_nas.strategies.driver import start_strategy

_CURVE_POINTS = 10


@dataclass(frozen=True)
class Search:
    regrets: list[float]
    """The best value less that of the recommendation, at each checkpoint."""
    headroom: float
    """The best value less the average one."""
    trials: int
    seconds: float
    """The processor time spent in `ask` and `tell`."""


def checkpoints(budget: int) -> list[int]:
    """Returns the numbers of trials after which a recommendation is scored."""
    return sorted({max(1, budget * step // _CURVE_POINTS) for step in range(1, _CURVE_POINTS + 1)})


def run_search(
    strategy: Component, problem: Problem, stops: Sequence[int], noise: float, seed: int
) -> Search:
    """Runs a search. One seed gives every strategy the same instance and noise, so results are paired."""
    instance = problem.draw(seed)
    errors = np.random.default_rng(derive_seed(seed, "noise"))
    search = start_strategy(strategy, problem.choices, stops[-1], seed)
    regrets, done, seconds = [], 0, 0.0
    for stop in stops:
        while done < min(stop, search.trials):
            began = time.process_time()
            choice = search.ask()
            asked = time.process_time()
            reward = min(max(instance.reward(choice) + errors.normal(0, noise), 0), 1)
            scored = time.process_time()
            search.tell(choice, reward)
            seconds += asked - began + time.process_time() - scored
            done += 1
        regrets.append(instance.best - instance.value(search.recommend()))
    return Search(regrets, instance.best - instance.average, done, seconds)
