"""The checks that a training makes as it goes. None of them can end it by failing."""

import logging
from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

import torch

from robustbench_nas.core.results import Epoch, ResultWarning
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.data.images import Images
from robustbench_nas.defenses.protocol import TwoPartLoss
from robustbench_nas.training.loop.history import History
from robustbench_nas.training.settings import TrainSettings
from robustbench_nas.training.trainer import Trainer
from robustbench_nas.training.validation import diagnosis
from robustbench_nas.training.validation.amounts import checked_images, is_attacked_after
from robustbench_nas.training.validation.held_out import HeldOutCheck
from robustbench_nas.training.validation.review import Review, Reviewer

_FEWEST_REVIEWED = 100  # Fewer held-out images could mislead a review, so it then reads training images.
Found = TypeVar("Found")
log = logging.getLogger("robustbench_nas")


class Validator:
    """It evaluates the weights that the trainer's model has now, and adds its warnings to `history`."""

    def __init__(
        self, trainer: Trainer, images: Images, held: Images | None, settings: TrainSettings, history: History
    ) -> None:
        self._trainer, self._network, self._settings, self._history = (
            trainer,
            trainer.network,
            settings,
            history,
        )
        self._held, self._losses = held, dict[int, float]()
        self.held_out = 0 if held is None else checked_images(settings, len(held), trainer.batches.images)
        """How many held-out images are checked after each epoch."""
        self._reviewed = held if held is not None and len(held) >= _FEWEST_REVIEWED else images

    @cached_property
    def _check(self) -> HeldOutCheck:
        assert self._held is not None
        first = self._held.subset(torch.arange(self.held_out))  # Every class has its fraction of these.
        return self._trainer.check_on(first, balanced=self._settings.balance)

    @cached_property
    def _reviewer(self) -> Reviewer:
        return Reviewer(self._trainer, self._reviewed)

    def epoch(self, number: int, loss: float) -> Epoch:
        if not self.held_out:
            return Epoch(loss=loss, clean=None, robust=None)
        robust = self._optional("the held-out PGD accuracy", lambda: self._robust_accuracy(number))
        answers = self._optional("the held-out accuracy", lambda: self._check.answers(self._network))
        if answers and answers.is_at_chance:
            self._history.at_chance.append(number)
        return Epoch(loss=loss, clean=answers.accuracy if answers else None, robust=robust)

    def _attacks_after(self, number: int) -> bool:
        return is_attacked_after(number, self._settings, self.held_out, self._trainer.batches.images)

    def _robust_accuracy(self, number: int) -> float | None:
        steps = self._settings.check_steps
        self._losses.pop(number, None)
        if not self._attacks_after(number):
            return None
        if self._settings.check == "thorough":
            return self._check.accuracy(self._network, pgd_steps=steps, small_steps=True)
        measures = self._check.measures(self._network, pgd_steps=steps)
        self._losses[number] = measures.loss
        return measures.robust

    def held_out_loss(self, number: int) -> float | None:
        """The model has the weights of epoch `number`, whose own check has mostly measured this."""
        if not self.held_out or number in self._losses:
            return self._losses.get(number)
        steps = self._settings.check_steps
        return self._optional(
            "the held-out loss", lambda: self._check.measures(self._network, pgd_steps=steps).loss
        )

    def review(self, *, thorough: bool) -> Review | None:
        review = self._optional(
            "the closer check", lambda: self._reviewer.review(self._network, thorough=thorough)
        )
        log.info("%s", review)
        return review

    def compare_modes(self, number: int) -> None:
        """Warn of a gap between train and eval mode. The warning is withdrawn if the gap closes."""
        trainer, settings, warnings = self._trainer, self._settings, self._history.warnings
        if not (self.held_out and self._attacks_after(number)):
            return
        if (gap := self._mode_gap(number)) is None:
            warnings[:] = [warning for warning in warnings if warning.code != Code.TRAINING_ESCAPED_ATTACK]
        elif all(warning.code != gap.code for warning in warnings):
            # A plugin's `mode` may mean anything, so only our own defenses are switched.
            is_ours = isinstance(trainer.defense, TwoPartLoss)
            if is_ours and settings.on_escape == "switch" and number < settings.epochs:
                gap = diagnosis.switched(gap)
            log.warning("%s", gap.message)
            warnings.append(gap)
            self.switch_mode_if_warned()

    def switch_mode_if_warned(self) -> None:
        if any(warning.code == Code.TRAINING_SWITCHED_MODE for warning in self._history.warnings):
            self._trainer.attack_in_train_mode()

    def warnings(self, kept: int) -> list[ResultWarning]:
        trainer, history = self._trainer, self._history
        warnings = diagnosis.short_reach(trainer.defense, trainer.threat) + history.warnings
        warnings += diagnosis.idle_parameters(trainer.step.idle_parameters)
        if history.adversarial:
            warnings += diagnosis.collapse(history.epochs, kept, history.best, history.at_chance)
        return warnings

    def _mode_gap(self, number: int) -> ResultWarning | None:
        # While eps is still rising, the modes differ only because batch norm has yet to see a full attack.
        is_rising = self._settings.eps_fraction(number / self._settings.epochs) < 1
        if is_rising or getattr(self._trainer.defense, "mode", None) != "eval":
            return None
        steps = self._settings.check_steps
        accuracies = self._optional(
            "the comparison of the modes",
            lambda: self._check.accuracy_by_mode(self._network, pgd_steps=steps),
        )
        return diagnosis.mode_gap(number, *accuracies) if accuracies else None

    def _optional(self, name: str, check: Callable[[], Found]) -> Found | None:
        try:
            return check()
        except Exception as error:
            log.warning("Could not compute %s.", name, exc_info=True)
            if (warning := diagnosis.failed_check(name, error)) not in self._history.warnings:
                self._history.warnings.append(warning)
            return None
