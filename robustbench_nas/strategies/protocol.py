"""What a strategy plugin must be.

A plugin is `factory(choices, budget, seed, **options)`. `choices` gives the number of options of each
decision; a choice is one option index per decision. No state is saved: a search resumes by replaying
`ask` and `tell`, so a strategy must be a deterministic function of its arguments and the rewards.
"""

from typing import Protocol

Choice = tuple[int, ...]


class Strategy(Protocol):
    """Proposes choices and learns their rewards.

    It may also have `scores() -> Sequence[float]`: the merit of each decision's recommended option.

    >>> class Lowest:
    ...     def __init__(self, choices, budget, seed):
    ...         self.trials, self.choice = 1, (0,) * len(choices)
    ...     def ask(self): return self.choice
    ...     def tell(self, choice, reward): pass
    ...     def recommend(self): return self.choice
    >>> rb.optimize(Lowest, choices=[3, 3], reward=lambda choice: 0.5)
    (0, 0)
    """

    trials: int
    """How many trials it will run: at most `budget`, and its own schedule if that is None."""

    def ask(self) -> Choice:
        """Returns the choice to try next. Each `ask` is followed by one `tell`."""

    def tell(self, choice: Choice, reward: float) -> None:
        """Learn the reward, a fraction in [0, 1], that `choice` earned."""

    def recommend(self) -> Choice:
        """Returns the best choice so far. It is called after any `tell`, and must not change later trials."""
