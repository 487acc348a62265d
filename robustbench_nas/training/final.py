"""Training a fixed network to the end, and keeping the weights of its best and its last epoch."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from robustbench_nas.attacks.learned.attacker import attacker_of
from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import DivergedError
from robustbench_nas.core.results import Caveat, Epoch, ModelResult
from robustbench_nas.core.stopwatch import Stopwatch
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.extra_images import ExtraImages
from robustbench_nas.data.images import Images
from robustbench_nas.data.splits import hold_out
from robustbench_nas.defenses.protocol import Defense, TwoPartLoss, is_adversarial
from robustbench_nas.models.borrowing import kept_as_it_is
from robustbench_nas.models.cost import count_parameters
from robustbench_nas.runtime.self_check import proven
from robustbench_nas.training import diagnosis
from robustbench_nas.training.averaging import WeightAverage
from robustbench_nas.training.batches import ExtraShare, first_images
from robustbench_nas.training.checkpoints import Checkpoints
from robustbench_nas.training.curves import curves_in
from robustbench_nas.training.defaults import is_large
from robustbench_nas.training.held_out import HeldOutCheck
from robustbench_nas.training.history import History, Weights
from robustbench_nas.training.recovery import Recovery
from robustbench_nas.training.review import FEWEST_HELD_OUT, Review, Reviewer
from robustbench_nas.training.settings import TrainSettings
from robustbench_nas.training.threshold_stem import threshold_stem
from robustbench_nas.training.trainer import Trainer
from robustbench_nas.training.view import View

log = logging.getLogger("robustbench_nas")
FEWEST_IMAGES = 2000
"""A training on fewer only tries the set-up out. Nothing is expected of its model, so it cannot fail."""
Found = TypeVar("Found")


class Trained(NamedTuple):
    result: ModelResult
    weights: dict[int, Weights]
    """Those of the best epoch and of the last, by their numbers."""
    seconds_per_epoch: float | None
    failure: str | None
    """Why the kept weights are useless, if they are."""


def train(
    model: nn.Module,
    images: Images,
    defense: Component,
    threat: ThreatModel,
    settings: TrainSettings,
    *,
    seed: int,
    device: torch.device,
    checkpoints: Checkpoints,
    progress: Callable[[float], None],
    classes: int | None = None,
    extra_images: ExtraImages | None = None,
    view: View = View(),  # noqa: B008 (It is frozen.)
    keeps_scales: bool = False,
    wrapper: Defense | None = None,
    last_check: bool = True,
) -> Trained:
    """Train `model` in place. It ends with the kept epoch's weights. Curves go beside the checkpoint.

    Only a caller that judges the model itself may leave the `last_check` out.
    """
    check = held = None
    if held_out := settings.held_out_images(len(images)):
        images, held = hold_out(images, held_out, derive_seed(seed, "hold out"))
        check = HeldOutCheck(
            held, threat, batch_size=settings.batch_size, seed=seed, device=device, balanced=settings.balance
        )
    trainer = Trainer(
        model,
        images,
        defense,
        threat,
        settings,
        epochs=settings.epochs,
        seed=seed,
        device=device,
        classes=classes,
        extra=ExtraShare(extra_images, settings.extra_share) if extra_images else None,
        view=view,
        keeps_scales=keeps_scales,
        wrapper=wrapper,
    )
    reviewed = held if held and held_out >= FEWEST_HELD_OUT else images
    with (
        threshold_stem(model) if settings.threshold_stem else nullcontext(),
        proven(model, first_images(images), device, training=True),
    ):
        training = _Training(trainer, check, cache(partial(Reviewer, trainer, reviewed)), settings)
        if settings.extra_share and not extra_images:
            training.history.warnings.append(diagnosis.missing_extra_images(settings))
        if extra_images and extra_images.left_out:
            training.history.warnings.append(diagnosis.leaked_extra_images(extra_images.left_out))
        training.run(checkpoints, progress)
        return training.finish(checkpoints, last_check)


class _Training:
    def __init__(
        self,
        trainer: Trainer,
        check: HeldOutCheck | None,
        reviewer: Callable[[], Reviewer],
        settings: TrainSettings,
    ) -> None:
        self.trainer, self.check, self.reviewer, self.settings = trainer, check, reviewer, settings
        self.history = History(is_adversarial(trainer.defense))
        self.attacker = attacker_of(trainer.defense) or nn.Module()
        self.stopwatch = Stopwatch()
        self.is_short = settings.epochs * trainer.images < FEWEST_IMAGES
        self.average = WeightAverage(trainer.model, settings) if settings.average else None
        if self.average:
            trainer.after_step = self.average.update
        recovers = settings.recover and not self.is_short
        self.recovery = Recovery(trainer, self._state, self._go_back_to) if recovers else None
        self._last_review: Review | None = None
        if settings.compile:
            trainer.compile()

    def run(self, checkpoints: Checkpoints, progress: Callable[[float], None]) -> None:
        settings, history = self.settings, self.history
        if saved := checkpoints.restore():
            self._load(saved)
            if self.recovery:
                self.recovery.load_state_dict(saved["recovery"])
            if any(warning.code == diagnosis.SWITCHED for warning in history.warnings):
                self._attack_in_train_mode()
            log.info("Resuming after epoch %d.", len(history.epochs))
        checkpoints.leave_out_warm_up()
        while len(history.epochs) < settings.epochs:
            with curves_in(checkpoints.path.parent, settings, history.epochs) as write_curves:
                for number in range(len(history.epochs) + 1, settings.epochs + 1):
                    self._advance(number)
                    if went_on := len(history.epochs) == number:
                        write_curves(number, history.epochs[-1])
                    if checkpoints.due():
                        self._save(checkpoints)
                    progress(len(history.epochs) / settings.epochs)
                    if not went_on:
                        break

    def finish(self, checkpoints: Checkpoints, last_check: bool) -> Trained:
        trainer, history, check, last = self.trainer, self.history, self.check, self.settings.epochs
        weights = {history.best: history.best_weights} if history.best_weights else {}
        if last not in weights:
            weights[last] = self._weights()
        kept, loss, review = self._kept_epoch(), None, None
        with kept_as_it_is(trainer.model):
            trainer.model.load_state_dict(weights[kept]["model"])
            if check:
                measure = partial(check.measures, trainer.network, pgd_steps=self.settings.check_steps)
                loss = self._optional("the held-out loss", lambda: measure().loss)
            if last_check:
                review = (
                    self._last_review if kept == last and self._last_review else self._review(thorough=True)
                )
        failure = None
        if review and not self.is_short:
            failure = diagnosis.uselessness(review, was_strengthened=trainer.adjustment.added_steps > 0)
        if failure:
            self._save(checkpoints)  # The same command then fails at once, and not after another training.
        result = ModelResult(
            parameters=count_parameters(trainer.model),
            epochs=tuple(history.epochs),
            kept_epoch=kept,
            best_epoch=history.best if check and history.best_weights else None,
            held_out_loss=loss,
            warnings=tuple(self._warnings(kept, review)),
        )
        trainer.model.train().load_state_dict(weights[kept]["model"])
        return Trained(result, weights, self.stopwatch.pace, failure)

    def _kept_epoch(self) -> int:
        if self.settings.keep == "last" or self.check is None:
            return self.settings.epochs
        if self.settings.keep == "best":
            return self.history.best
        return self.history.last_unless_worse(len(self.check.images))

    def _state(self) -> dict[str, Any]:
        average = self.average.state_dict() if self.average else {}
        return {"trainer": self.trainer.state_dict(), "average": average} | self.history.state_dict()

    def _save(self, checkpoints: Checkpoints) -> None:
        checkpoints.save(self._state() | {"recovery": self.recovery and self.recovery.state_dict()})

    def _load(self, state: dict[str, Any]) -> None:
        self.trainer.load_state_dict(state["trainer"])
        if self.average:
            self.average.load_state_dict(state["average"])
        self.history.load_state_dict(state, keeps_best=self.settings.keep == "best")

    def _go_back_to(self, state: dict[str, Any]) -> None:
        """The warnings stay, as does a switch of the attack's mode that one of them tells of."""
        self._load(state | {"warnings": self.history.state_dict()["warnings"]})

    def _judged(self) -> AbstractContextManager[None]:
        """Meanwhile the model has the weights that are checked and kept."""
        return self.average.applied() if self.average else nullcontext()

    def _weights(self) -> Weights:
        with self._judged():
            state = self.trainer.model.train().state_dict()
            return deepcopy(Weights(model=state, attacker=self.attacker.state_dict()))

    def _optional(self, name: str, check: Callable[[], Found]) -> Found | None:
        """No check is worth the training that it would end by failing."""
        try:
            return check()
        except Exception as error:
            log.warning("Could not compute %s.", name, exc_info=True)
            if (warning := diagnosis.failed_check(name, error)) not in self.history.warnings:
                self.history.warnings.append(warning)
            return None

    def _advance(self, number: int) -> None:
        """Add this epoch to the history, or go back to an earlier one."""
        try:
            epoch = self._run_epoch(number)
        except DivergedError:
            if self.recovery is None or self.recovery.is_spent:
                raise
            self.recovery.go_back(number, "unstable", "the loss was not finite")
            return
        log.info("Epoch %d of %d: %s", number, self.settings.epochs, epoch)
        self.history.add(epoch, self._weights)
        self._go_back_if_failed(number)

    def _run_epoch(self, number: int) -> Epoch:
        network, check, settings = self.trainer.network, self.check, self.settings
        with self.stopwatch.lap():
            loss = self.trainer.run_epoch(number - 1)
        if check is None:
            return Epoch(loss=loss, clean=None, robust=None)
        self._optional("the check for an escape", partial(self._watch_for_escape, check, number))
        attack = partial(
            check.accuracy, pgd_steps=settings.check_steps, small_steps=settings.check == "thorough"
        )
        with self._judged():
            robust = self._optional("the held-out PGD accuracy", partial(attack, network))
            answers = self._optional("the held-out accuracy", partial(check.answers, network))
        if answers and answers.is_at_chance:
            self.history.at_chance.append(number)
        return Epoch(loss=loss, clean=answers.accuracy if answers else None, robust=robust)

    def _review(self, *, thorough: bool) -> Review | None:
        review = self._optional(
            "the closer check", lambda: self.reviewer().review(self.trainer.network, thorough=thorough)
        )
        log.info("%s", review)
        return review

    def _go_back_if_failed(self, number: int) -> None:
        recovery, is_last = self.recovery, number == self.settings.epochs
        fall = self.check and diagnosis.fall(self.history, len(self.check.images))
        if not (recovery and recovery.is_due(number, has_fallen=bool(fall and recovery.can_strengthen))):
            return
        with self._judged():
            # Under a small eps, a network hardly ever hides from PGD what other attacks would find.
            review = self._review(thorough=is_last or is_large(self.trainer.threat))
        if review and review.answers.is_constant and review.answers.is_at_chance:
            recovery.go_back(number, "unstable", "the network gave one answer for all images")
        elif recovery.can_strengthen and (sign := fall or (review and diagnosis.fooling(review))):
            recovery.go_back(number, "fooled", sign)
        else:
            recovery.approve(number)
            self._last_review = review if is_last else None

    def _watch_for_escape(self, check: HeldOutCheck, number: int) -> None:
        """The warning names the epoch in which the escape began, and is withdrawn if the network recovers."""
        warnings = self.history.warnings
        escape = diagnosis.escape(self.trainer.network, self.trainer.defense, check, self.settings, number)
        if escape is None:
            warnings[:] = [warning for warning in warnings if warning.code != diagnosis.ESCAPED]
        elif all(warning.code != escape.code for warning in warnings):
            # A plugin's `mode` may mean anything, so only our own defenses are switched.
            is_ours = isinstance(self.trainer.defense, TwoPartLoss)
            if is_ours and self.settings.on_escape == "switch" and number < self.settings.epochs:
                self._attack_in_train_mode()
                escape = diagnosis.switched(escape)
            log.warning("%s", escape.message)
            warnings.append(escape)

    def _attack_in_train_mode(self) -> None:
        object.__setattr__(self.trainer.defense, "mode", "train")  # Most defenses are frozen.

    def _warnings(self, kept: int, review: Review | None) -> list[Caveat]:
        trainer, history = self.trainer, self.history
        warnings = diagnosis.short_reach(trainer.defense, trainer.threat) + history.warnings
        warnings += diagnosis.idle_parameters(trainer.idle_parameters)
        warnings += self.recovery.warnings if self.recovery else []
        if history.adversarial:
            warnings += diagnosis.collapse(history.epochs, kept, history.best, history.at_chance)
        return warnings + (diagnosis.of_the_kept_weights(review, is_short=self.is_short) if review else [])
