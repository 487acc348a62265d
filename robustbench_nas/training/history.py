"""What a training has seen so far: each epoch's figures, the best epoch's weights, and its warnings."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, TypedDict

from torch import Tensor

from robustbench_nas.core.results import Caveat, Epoch


class Weights(TypedDict):
    model: dict[str, Tensor]
    attacker: dict[str, Tensor]
    """Those of the attacker that the defense trains. Most defenses have none."""


@dataclass
class History:
    adversarial: bool
    """Whether accuracy under PGD decides which epoch is best. If not, clean accuracy does."""
    epochs: list[Epoch] = field(default_factory=list)
    best_weights: Weights | None = None
    warnings: list[Caveat] = field(default_factory=list)

    @property
    def best(self) -> int:
        """The best epoch, counted from 1. Of equals, as all are with no held-out images, the last wins."""

        def merit(index: int) -> tuple[float | None, float | None, int]:
            epoch = self.epochs[index]
            return epoch.robust if self.adversarial else 0, epoch.clean, index

        return 1 + max(range(len(self.epochs)), key=merit)

    def add(self, epoch: Epoch, weights: Weights) -> None:
        self.epochs.append(epoch)
        if self.best == len(self.epochs):
            self.best_weights = deepcopy(weights)

    def state_dict(self) -> dict[str, Any]:
        return {
            "epochs": [epoch.model_dump() for epoch in self.epochs],
            "best": self.best_weights,
            "warnings": [warning.model_dump() for warning in self.warnings],
        }

    def load_state_dict(self, state: dict[str, Any], *, keeps_best: bool) -> None:
        self.epochs = [Epoch(**epoch) for epoch in state["epochs"]]
        if "kept" in state:
            # A checkpoint of format 1 has only the weights that `keep` named.
            self.best_weights = state["kept"] if keeps_best or self.best == len(self.epochs) else None
        else:
            self.best_weights = state["best"]
            self.warnings = [Caveat(**warning) for warning in state["warnings"]]
