"""Going back to the last good state when a training fails, and going on in a way that avoids the failure."""

import logging
from collections.abc import Callable
from copy import deepcopy
from typing import Any, Literal

from robustbench_nas.core.results import ResultWarning
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.defenses.protocol import TwoPartDefense, is_adversarial
from robustbench_nas.training.trainer import Adjustment, Trainer
from robustbench_nas.training.validation.amounts import epochs_between_reviews

Fault = Literal["unstable", "overfitted"]
"""An unstable network has diverged, or gives one answer for all. The other is catastrophic overfitting."""
_MOST_TIMES = 3
_MOST_STEPS = 40
log = logging.getLogger("robustbench_nas")


class Recovery:
    def __init__(
        self,
        trainer: Trainer,
        save: Callable[[], dict[str, Any]],
        load: Callable[[dict[str, Any]], None],
        *,
        keeps_defense: bool,
    ) -> None:
        """`save` gives the training's state, and `load` puts one back."""
        self._trainer, self._save, self._load = trainer, save, load
        has_an_attack = is_adversarial(trainer.defense) and isinstance(trainer.defense, TwoPartDefense)
        self.can_strengthen = has_an_attack and trainer.steps_on_logits and not keeps_defense
        self._stride = epochs_between_reviews(trainer.epochs, trainer.batches.images)
        self.warnings: list[ResultWarning] = []
        self.approve(0)

    @property
    def is_spent(self) -> bool:
        return len(self.warnings) == _MOST_TIMES

    def is_due(self, epoch: int, *, has_fallen: bool) -> bool:
        """Whether to review the network after this epoch. Before eps is whole, it need not be robust."""
        trainer = self._trainer
        if self.is_spent or trainer.eps_fraction(epoch / trainer.epochs) < 1:
            return False
        return has_fallen or epoch == trainer.epochs or epoch % self._stride == 0

    def to_beat(self, is_last: bool) -> float:
        """The last good state's accuracy under a strong attack. At the end, no gap has time left to close."""
        return 1.0 if is_last and not self._trainer.adjustment.added_steps else self._good_accuracy

    def approve(self, epoch: int, accuracy: float = 0.0) -> None:
        self._good_epoch, self._good, self._good_accuracy = epoch, deepcopy(self._save()), accuracy

    def go_back(self, epoch: int, fault: Fault, sign: str) -> None:
        trainer, before = self._trainer, self._trainer.adjustment
        if fault == "overfitted":
            own = getattr(trainer.defense, "steps", 1)
            steps = min(2 * max(before.added_steps, own if isinstance(own, int) else 1) + 1, _MOST_STEPS)
            trainer.adjustment, sign = (
                before._replace(added_steps=steps),
                f"{sign} (catastrophic overfitting)",
            )
            change = (
                f"each image was also attacked by PGD-{steps}, and trained on the worse of its two examples"
            )
        else:
            start = self._good_epoch / trainer.epochs
            trainer.adjustment = before._replace(
                lr_factor=before.lr_factor / 2, ramp=(start, (1 + start) / 2)
            )
            change = "the rate was halved, and eps rose from 0 over half of the remaining steps"
        self._load(deepcopy(self._good))
        where = f"epoch {self._good_epoch}" if self._good_epoch else "its start"
        message = f"After epoch {epoch}, {sign}. The training went back to {where}. From there on, {change}."
        log.warning("%s", message)
        self.warnings.append(Code.TRAINING_RECOVERED(message))

    def state_dict(self) -> dict[str, Any]:
        return {
            "good": (self._good_epoch, self._good, self._good_accuracy),
            "adjustment": tuple(self._trainer.adjustment),
            "warnings": [warning.model_dump() for warning in self.warnings],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._good_epoch, self._good, self._good_accuracy = state["good"]
        self._trainer.adjustment = Adjustment(*state["adjustment"])
        self.warnings = [ResultWarning(**warning) for warning in state["warnings"]]
