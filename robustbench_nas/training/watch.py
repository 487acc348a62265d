"""The checks that a training makes as it goes. None of them can end it by failing."""

import logging
from collections.abc import Callable
from typing import TypeVar

from robustbench_nas.core.caveats import Code
from robustbench_nas.core.results import Caveat, Epoch
from robustbench_nas.data.images import Images
from robustbench_nas.defenses.protocol import TwoPartLoss
from robustbench_nas.training import diagnosis
from robustbench_nas.training.checks import Checks
from robustbench_nas.training.history import History
from robustbench_nas.training.review import Review
from robustbench_nas.training.settings import TrainSettings
from robustbench_nas.training.trainer import Trainer

Found = TypeVar("Found")
log = logging.getLogger("robustbench_nas")


class Watch:
    """It judges the weights that the trainer's model has now, and adds its warnings to `history`."""

    def __init__(
        self, trainer: Trainer, images: Images, held: Images | None, settings: TrainSettings, history: History
    ) -> None:
        self._trainer, self._settings, self._history = trainer, settings, history
        self.held_out = 0 if held is None else len(held)
        self.checks = Checks(trainer, images, held, settings)

    def epoch(self, number: int, loss: float) -> Epoch:
        if not self.held_out:
            return Epoch(loss=loss, clean=None, robust=None)
        self._trainer.brief_team(to_train=False)
        robust = self._optional("the held-out PGD accuracy", self.checks.robust)
        answers = self._optional("the held-out accuracy", self.checks.answers)
        if answers and answers.is_at_chance:
            self._history.at_chance.append(number)
        return Epoch(loss=loss, clean=answers.accuracy if answers else None, robust=robust)

    def held_out_loss(self) -> float | None:
        if not self.held_out:
            return None
        self._trainer.brief_team(to_train=False)
        return self._optional("the held-out loss", self.checks.loss)

    def review(self, *, thorough: bool) -> Review | None:
        self._trainer.brief_team(to_train=False)
        review = self._optional("the closer check", self.checks.review, thorough)
        log.info("%s", review)
        return review

    def for_escape(self, number: int) -> None:
        """The warning names the epoch in which the escape began, and is withdrawn if the network recovers."""
        trainer, settings, warnings = self._trainer, self._settings, self._history.warnings
        if not self.held_out:
            return
        if (escape := self._escape(number)) is None:
            warnings[:] = [warning for warning in warnings if warning.code != Code.TRAINING_ESCAPED_ATTACK]
        elif all(warning.code != escape.code for warning in warnings):
            # A plugin's `mode` may mean anything, so only our own defenses are switched.
            is_ours = isinstance(trainer.defense, TwoPartLoss)
            if is_ours and settings.on_escape == "switch" and number < settings.epochs:
                escape = diagnosis.switched(escape)
            log.warning("%s", escape.message)
            warnings.append(escape)
            self.switch_mode_if_escaped()

    def switch_mode_if_escaped(self) -> None:
        if any(warning.code == Code.TRAINING_SWITCHED_MODE for warning in self._history.warnings):
            self._trainer.attack_in_train_mode()

    def warnings(self, kept: int) -> list[Caveat]:
        trainer, history = self._trainer, self._history
        warnings = diagnosis.short_reach(trainer.defense, trainer.threat) + history.warnings
        warnings += diagnosis.idle_parameters(trainer.idle_parameters)
        if history.adversarial:
            warnings += diagnosis.collapse(history.epochs, kept, history.best, history.at_chance)
        return warnings

    def _escape(self, number: int) -> Caveat | None:
        # While eps is still rising, the modes differ only because batch norm has yet to see a full attack.
        is_rising = self._settings.eps_share(number / self._settings.epochs) < 1
        if is_rising or getattr(self._trainer.defense, "mode", None) != "eval":
            return None
        self._trainer.brief_team(to_train=False)
        accuracies = self._optional("the check for an escape", self.checks.by_mode)
        return diagnosis.escape(number, *accuracies) if accuracies else None

    def _optional(self, name: str, check: Callable[..., Found], *arguments: int) -> Found | None:
        try:
            return self.checks.lead(check, *arguments)
        except Exception as error:
            log.warning("Could not compute %s.", name, exc_info=True)
            if (warning := diagnosis.failed_check(name, error)) not in self._history.warnings:
                self._history.warnings.append(warning)
            return None
