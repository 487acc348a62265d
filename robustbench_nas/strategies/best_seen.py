"""What the baselines share."""

from collections.abc import Sequence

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
