"""The search: ask a strategy, have its network judged, and tell it. It stops whenever it lacks a reward."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from robustbench_nas.core.errors import DivergedError, PluginError
from robustbench_nas.core.genotype import AnyGenotype
from robustbench_nas.core.results import ResultWarning, SearchResult, Trial
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.searching.spaces.base import SearchSpace
from robustbench_nas.strategies.driver import CheckedStrategy, replay
from robustbench_nas.strategies.protocol import Choice

_MOST_AT_ONCE = 256
_GROWTH_BETWEEN_LOOKS = 1.5


class Unscored(NamedTuple):
    """The networks that a search is waiting for, all at one rung."""

    genotypes: list[AnyGenotype]
    rung: int


class TrialScorer(ABC):
    """It gives a search its networks and their rewards."""

    pays_nothing_for_divergence = True

    def __init__(self, space: SearchSpace, seed: int) -> None:
        self.space, self.seed = space, seed

    @abstractmethod
    def reward(self, genotype: AnyGenotype, rung: int) -> float | None:
        """None if the network has yet to be judged, and 0 if its training diverged."""

    def network(self, choice: Choice) -> AnyGenotype:
        return self.space.genotype(choice, self.seed)

    def recommended(self, strategy: CheckedStrategy) -> AnyGenotype:
        return self.network(strategy.recommend())

    def after_trial(self, trials: Sequence[Trial]) -> None:  # noqa: B027 (It is optional.)
        """A place to save and to report."""

    def why_nothing(self) -> str:
        return "If they diverged, try a lower search.lr."

    def doubts(self, rewards: Sequence[float], networks: int) -> tuple[ResultWarning, ...]:
        if networks > 1 and len(set(rewards)) == 1:
            message = "Every trial got the same reward, so the network found is no better than a random one."
            return (Code.SEARCH_EQUAL_REWARDS(message),)
        if failed := rewards.count(0):
            message = f"{failed} of {len(rewards)} trials earned nothing. {self.why_nothing()}"
            return (Code.SEARCH_FAILED_TRIALS(message),)
        return ()


@dataclass
class Search:
    start: Callable[[], CheckedStrategy]
    scorer: TrialScorer
    finalists: Sequence[int] = ()
    """How many networks go on to each later rung."""
    trials: list[Trial] = field(default_factory=list)
    """Those so far."""
    _asked: Choice | None = None
    _next_look: float = 0

    @cached_property
    def _strategy(self) -> CheckedStrategy:
        replay(strategy := self.start(), self.trials)
        return strategy

    @property
    def planned(self) -> int:
        """How many networks it judges, at most."""
        return self._strategy.trials + sum(self.finalists)

    def run(self) -> tuple[SearchResult, list[AnyGenotype]] | Unscored:
        """The result, with the networks from the best down. After `Unscored`, a further call goes on."""
        strategy, trials = self._strategy, self.trials
        while len(trials) < strategy.trials:
            choice = self._asked = self._asked or strategy.ask()
            if (reward := self.scorer.reward(self.scorer.network(choice), 0)) is None:
                return self._waiting([self.scorer.network(next_up) for next_up in self._next_up(choice)], 0)
            strategy.tell(choice, reward)
            trials.append(Trial(choice=choice, reward=reward))
            self._asked = None
            self.scorer.after_trial(trials)
        if self.scorer.pays_nothing_for_divergence and not any(trial.reward for trial in trials):
            raise DivergedError(f"No trial earned any reward. {self.scorer.why_nothing()}")
        tried = [
            self.scorer.network(trial.choice) for trial in sorted(trials, key=lambda trial: -trial.reward)
        ]
        ranked = _distinct([self.scorer.recommended(strategy), *tried])
        networks, all_rewards = len(_distinct(tried)), [trial.reward for trial in trials]
        for rung, count in enumerate(self.finalists, start=1):
            kept = ranked[:count]
            rewards = [self.scorer.reward(genotype, rung) for genotype in kept]
            if None in rewards:
                return self._waiting(kept, rung)
            all_rewards += (reward or 0 for reward in rewards)
            ranked[:count] = [kept[i] for i in sorted(range(len(kept)), key=lambda i: -(rewards[i] or 0))]
        result = SearchResult(
            genotype=ranked[0],
            trials=tuple(trials),
            distinct_networks=networks,
            warnings=self.scorer.doubts(all_rewards, networks),
        )
        return result, ranked

    def _waiting(self, genotypes: Sequence[AnyGenotype], rung: int) -> Unscored:
        return Unscored([one for one in _distinct(genotypes) if self.scorer.reward(one, rung) is None], rung)

    def _next_up(self, choice: Choice) -> list[Choice]:
        """Looking ahead replays the whole search, so it gets rarer for as long as it finds nothing."""
        if len(self.trials) < self._next_look:
            return [choice]
        if len(certain := self._certain(self.trials, choice)) == 1:
            self._next_look = _GROWTH_BETWEEN_LOOKS * len(self.trials)
        return certain

    def _certain(self, trials: Sequence[Trial], choice: Choice) -> list[Choice]:
        """`choice`, and those after it that the strategy makes whatever rewards come. They can run at once.

        Copies of the strategy are told made-up rewards until they disagree. The real one is told only true
        rewards, in order, so the search is the same with any number of workers.
        """
        copies, draw, certain = [self.start() for _ in range(3)], random.Random(0), list[Choice]()
        for copy in copies:
            replay(copy, trials)
        for _ in range(min(copies[0].trials - len(trials), _MOST_AT_ONCE)):
            if len(asked := {copy.ask() for copy in copies}) > 1:
                break
            certain += asked
            for copy, reward in zip(copies, (0.0, 1.0, draw.random()), strict=True):
                copy.tell(certain[-1], reward)
        # A search that chose anew at each replay would ask for trials for ever.
        if certain[:1] != [choice] or self.scorer.network(choice) != self.scorer.network(choice):
            raise PluginError(
                f"The search with {copies[0].name!r} cannot be replayed: the same seed and rewards gave "
                "another network. Its strategy and its space must draw only from their seeds."
            )
        return certain


def _distinct(genotypes: Sequence[AnyGenotype]) -> list[AnyGenotype]:
    return list({genotype.model_dump_json(): genotype for genotype in genotypes}.values())
