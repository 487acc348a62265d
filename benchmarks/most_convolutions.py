"""A control for tables of NAS-Bench-201's cells, which needs no search: a 3x3 convolution on every edge."""

from collections.abc import Sequence


class MostConvolutions:
    """`op` is that convolution's place among the table's options."""

    def __init__(self, choices: Sequence[int], budget: int | None, seed: int, *, op: int = 3) -> None:
        self.trials, self._choice = 1, (op,) * len(choices)

    def ask(self) -> tuple[int, ...]:
        return self._choice

    def tell(self, choice: Sequence[int], reward: float) -> None:
        """It learns nothing."""

    def recommend(self) -> tuple[int, ...]:
        return self._choice
