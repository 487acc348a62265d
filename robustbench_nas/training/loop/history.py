"""What a training has seen so far: each epoch's results, the best epoch's weights, and its warnings."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypedDict

from torch import Tensor

from robustbench_nas.core.results import Epoch, ResultWarning


class Weights(TypedDict):
    model: dict[str, Tensor]
    attacker: dict[str, Tensor]
    """Those of the attacker that the defense trains. Most defenses have none."""


@dataclass
class History:
    adversarial: bool
    """Whether accuracy under PGD decides which epoch is best. If not, clean accuracy does."""
    epochs: list[Epoch] = field(default_factory=list)
    at_chance: list[int] = field(default_factory=list)
    """The epochs that only guess. One answer for all images is robust, so these must not pass for good."""
    best_weights: Weights | None = None
    warnings: list[ResultWarning] = field(default_factory=list)
    smoothed: bool = False
    """Whether the estimate of the certified accuracy decides which epoch is best."""

    @property
    def best(self) -> int:
        """The best epoch, counted from 1. Of equals, as all are with no held-out images, the last wins."""
        return max(range(1, len(self.epochs) + 1), key=self._merit)

    def last_unless_worse(self, held_out: int) -> int:
        """The best epoch if it beats the last by over two standard errors. A smaller lead is mostly luck."""
        best, last = self._merit(self.best), self._merit(len(self.epochs))
        noise = 2 * math.sqrt(max(best[1] * (1 - best[1]), 0) / held_out)
        return self.best if best[0] > last[0] or best[1] - last[1] > noise else len(self.epochs)

    def add(self, epoch: Epoch, weights: Callable[[], Weights]) -> None:
        self.epochs.append(epoch)
        if self.best == len(self.epochs):
            self.best_weights = weights()

    def _merit(self, number: int) -> tuple[bool, float, float, int]:
        epoch = self.epochs[number - 1]
        deciding = epoch.robust if self.adversarial or self.smoothed else epoch.clean
        return number not in self.at_chance, deciding or 0, epoch.clean or 0, number

    def state_dict(self) -> dict[str, Any]:
        return {
            "epochs": [epoch.model_dump() for epoch in self.epochs],
            "at_chance": self.at_chance,
            "best": self.best_weights,
            "warnings": [warning.model_dump() for warning in self.warnings],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epochs = [Epoch(**epoch) for epoch in state["epochs"]]
        self.at_chance = list(state["at_chance"])
        self.best_weights = state["best"]
        self.warnings = [ResultWarning(**warning) for warning in state["warnings"]]
