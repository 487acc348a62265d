"""The checks that a training makes as it goes. None of them can end it by failing."""

import logging
from collections.abc import Callable
from functools import cached_property, partial
from typing import TypeVar

from robustbench_nas.core.caveats import Code
from robustbench_nas.core.results import Caveat, Epoch
from robustbench_nas.data.images import Images
from robustbench_nas.defenses.protocol import TwoPartLoss
from robustbench_nas.training import diagnosis
from robustbench_nas.training.history import History
from robustbench_nas.training.review import Review, Reviewer
from robustbench_nas.training.settings import TrainSettings
from robustbench_nas.training.trainer import Trainer

_FEWEST_REVIEWED = 100  # Fewer held-out images could mislead a review, so it then reads training images.
Found = TypeVar("Found")
log = logging.getLogger("robustbench_nas")


class Watch:
    """It judges the weights that the trainer's model has now, and adds its warnings to `history`."""

    def __init__(
        self, trainer: Trainer, images: Images, held: Images | None, settings: TrainSettings, history: History
    ) -> None:
        self._trainer, self._settings, self._history = trainer, settings, history
        self.held_out = 0 if held is None else len(held)
        self._reviewed = held if held is not None and len(held) >= _FEWEST_REVIEWED else images
        self._check = None if held is None else trainer.check_on(held, balanced=settings.balance)

    def epoch(self, number: int, loss: float) -> Epoch:
        network, settings = self._trainer.network, self._settings
        if (check := self._check) is None:
            return Epoch(loss=loss, clean=None, robust=None)
        attack = partial(
            check.accuracy, pgd_steps=settings.check_steps, small_steps=settings.check == "thorough"
        )
        robust = self._optional("the held-out PGD accuracy", partial(attack, network))
        answers = self._optional("the held-out accuracy", partial(check.answers, network))
        if answers and answers.is_at_chance:
            self._history.at_chance.append(number)
        return Epoch(loss=loss, clean=answers.accuracy if answers else None, robust=robust)

    def held_out_loss(self) -> float | None:
        if self._check is None:
            return None
        measure = partial(self._check.measures, self._trainer.network, pgd_steps=self._settings.check_steps)
        return self._optional("the held-out loss", lambda: measure().loss)

    def review(self, *, thorough: bool) -> Review | None:
        network = self._trainer.network
        review = self._optional("the closer check", lambda: self._reviewer.review(network, thorough=thorough))
        log.info("%s", review)
        return review

    def for_escape(self, number: int) -> None:
        """The warning names the epoch in which the escape began, and is withdrawn if the network recovers."""
        trainer, settings, warnings = self._trainer, self._settings, self._history.warnings
        if self._check is None:
            return
        look = partial(diagnosis.escape, trainer.network, trainer.defense, self._check, settings, number)
        if (escape := self._optional("the check for an escape", look)) is None:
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

    @cached_property
    def _reviewer(self) -> Reviewer:
        return Reviewer(self._trainer, self._reviewed)

    def _optional(self, name: str, check: Callable[[], Found]) -> Found | None:
        try:
            return check()
        except Exception as error:
            log.warning("Could not compute %s.", name, exc_info=True)
            if (warning := diagnosis.failed_check(name, error)) not in self._history.warnings:
                self._history.warnings.append(warning)
            return None
