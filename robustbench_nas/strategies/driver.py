"""Running a strategy plugin, and holding it and its caller to the contract."""

import math
import reprlib
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from statistics import fmean
from typing import Any

from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import InputError, PluginError
from robustbench_nas.core.results import Trial
from robustbench_nas.plugins.components import create
from robustbench_nas.strategies.protocol import Choice, Strategy

MAX_DECISIONS = 1000
MAX_OPTIONS = 1000


class CheckedStrategy:
    """A strategy whose answers are checked, and which always has `scores`."""

    def __init__(self, name: str, plugin: Strategy, choices: Sequence[int], budget: int | None) -> None:
        self.name = name
        self._plugin = plugin
        self._choices = choices
        self._history: list[tuple[Choice, float]] = []
        for method in ("ask", "tell", "recommend"):
            if not callable(getattr(plugin, method, None)):
                raise self._broken(f"it has no method {method}()")
        trials: Any = getattr(plugin, "trials", None)
        if not _is_whole(trials, 1, budget or math.inf):
            raise self._broken(f"`trials` is {trials!r}, not a whole number from 1 to the budget ({budget})")
        self.trials = int(trials)

    def ask(self) -> Choice:
        return self._checked_choice("ask", self._plugin.ask())

    def tell(self, choice: Choice, reward: float) -> None:
        trial = (tuple(choice), _checked_reward(reward))
        self._history.append(trial)
        self._plugin.tell(*trial)

    def recommend(self) -> Choice:
        return self._checked_choice("recommend", self._plugin.recommend())

    def scores(self) -> list[float]:
        """Returns the merit of each decision's recommended option."""
        if not hasattr(self._plugin, "scores"):
            return [self._mean_reward(decision, option) for decision, option in enumerate(self.recommend())]
        answer = self._plugin.scores()
        scores = _items(answer)
        finite = all(isinstance(score, Real) and math.isfinite(score) for score in scores)
        if len(scores) != len(self._choices) or not finite:
            raise self._broken(f"scores() gave {reprlib.repr(answer)}, not one finite number per decision")
        return [float(score) for score in scores]

    def _mean_reward(self, decision: int, option: int) -> float:
        rewards = [reward for choice, reward in self._history if choice[decision] == option]
        # Nothing speaks for an option that was never tried.
        return fmean(rewards) if rewards else 0.0

    def _checked_choice(self, method: str, answer: Any) -> Choice:
        choice = _items(answer)
        if len(choice) != len(self._choices):
            raise self._broken(f"{method}() gave {reprlib.repr(answer)}, not {len(self._choices)} indices")
        for decision, (option, options) in enumerate(zip(choice, self._choices, strict=True)):
            if not _is_whole(option, 0, options - 1):
                raise self._broken(
                    f"{method}() gave {option!r} for decision {decision}, "
                    f"not a whole number from 0 to {options - 1}"
                )
        return tuple(map(int, choice))

    def _broken(self, fault: str) -> PluginError:
        return PluginError(f"The strategy {self.name!r} broke its contract: {fault}.")


def start_strategy(
    component: Component, choices: Sequence[int], budget: int | None, seed: int
) -> CheckedStrategy:
    given = _items(choices)
    if not 1 <= len(given) <= MAX_DECISIONS or not all(_is_whole(count, 1, MAX_OPTIONS) for count in given):
        raise InputError(
            f"choices is {reprlib.repr(choices)}. Give the number of options (1 to {MAX_OPTIONS}) of each "
            f"decision (1 to {MAX_DECISIONS} of them), such as [5] * 6."
        )
    if budget is not None and not _is_whole(budget, 1, math.inf):
        raise InputError(f"The budget is {budget!r}. Give a whole number of trials, at least 1.")
    if not _is_whole(seed, -math.inf, math.inf):
        raise InputError(f"The seed is {seed!r}. Give a whole number.")
    counts = tuple(map(int, given))
    budget = None if budget is None else int(budget)
    plugin = create("strategies", component, counts, budget, int(seed))
    return CheckedStrategy(component.name, plugin, counts, budget)


def replay(strategy: CheckedStrategy, trials: Sequence[Trial]) -> None:
    for trial in trials:
        if strategy.ask() != trial.choice:
            raise PluginError(
                f"The strategy {strategy.name!r} cannot resume: given the same seed and rewards, "
                "it chose differently."
            )
        strategy.tell(trial.choice, trial.reward)


def _checked_reward(reward: Any) -> float:
    try:
        # Not isinstance: a tensor of one element is a fine reward, and a string is not.
        value = reward.__float__()
    except (AttributeError, TypeError, ValueError, RuntimeError, OverflowError):
        raise InputError(f"The reward is {reprlib.repr(reward)}. Give one number from 0 to 1.") from None
    if not 0 <= value <= 1:
        hint = "Divide a percentage by 100." if 1 < value <= 100 else "Give an accuracy, not a loss."
        raise InputError(f"The reward is {value}, but must be a number from 0 to 1. {hint}")
    return value


def _items(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) else ()


def _is_whole(value: Any, low: float, high: float) -> bool:
    whole = type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
    return whole and low <= value <= high
