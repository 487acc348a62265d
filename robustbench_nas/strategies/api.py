"""`rb.optimize`: any strategy on any reward function."""

from collections.abc import Callable, Sequence
from typing import Any

from robustbench_nas.core.errors import InputError
from robustbench_nas.plugins.components import resolve
from robustbench_nas.plugins.objects import named
from robustbench_nas.strategies.driver import start_strategy


def optimize(
    strategy: str | Callable[..., Any],
    *,
    choices: Sequence[int],
    reward: Callable[[tuple[int, ...]], float],
    budget: int | None = None,
    seed: int = 0,
) -> tuple[int, ...]:
    """Search for the choice with the highest reward, and return the one that the strategy recommends.

    `strategy` is a name with any options, such as "abandit:repeats=1", or a class. `choices` gives the
    number of options of each decision. `reward` maps one option index per decision to an accuracy in [0, 1].
    It is called at most `budget` times; without a budget, the strategy follows its own schedule.

    >>> rb.optimize("random", choices=[2, 2], reward=lambda choice: sum(choice) / 2, budget=20)
    (1, 1)
    """
    if not callable(reward):
        raise InputError("reward must be a function from a tuple of option indices to a number in [0, 1].")
    name = named("strategies", strategy)
    search = start_strategy(resolve("strategies", name), choices, budget, seed)
    for _ in range(search.trials):
        choice = search.ask()
        search.tell(choice, reward(choice))
    return search.recommend()
