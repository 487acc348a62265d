"""Training a fixed network to the end, and keeping the weights of its best and its last epoch."""

import logging
from collections.abc import Callable
from contextlib import nullcontext, suppress
from copy import deepcopy
from functools import partial
from typing import NamedTuple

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
from robustbench_nas.defenses.protocol import TwoPartLoss, is_adversarial
from robustbench_nas.models.cost import count_parameters
from robustbench_nas.runtime.self_check import proven
from robustbench_nas.training import diagnosis
from robustbench_nas.training.averaging import WeightAverage
from robustbench_nas.training.batches import ExtraShare, first_images
from robustbench_nas.training.checkpoints import Checkpoints
from robustbench_nas.training.curves import curves_in
from robustbench_nas.training.held_out import HeldOutCheck
from robustbench_nas.training.history import History, Weights
from robustbench_nas.training.settings import TrainSettings
from robustbench_nas.training.threshold_stem import threshold_stem
from robustbench_nas.training.trainer import Trainer

log = logging.getLogger("robustbench_nas")


class Trained(NamedTuple):
    result: ModelResult
    weights: dict[int, Weights]
    """Those of the best epoch and of the last, by their numbers."""
    seconds_per_epoch: float | None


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
) -> Trained:
    """Train `model` in place. It ends with the kept epoch's weights. Curves go beside the checkpoint."""
    check = None
    if held_out := settings.held_out_images(len(images)):
        images, held = hold_out(images, held_out, derive_seed(seed, "hold out"))
        check = HeldOutCheck(held, threat, batch_size=settings.batch_size, seed=seed, device=device)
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
    )
    with (
        threshold_stem(model) if settings.threshold_stem else nullcontext(),
        proven(model, first_images(images), device, training=True),
    ):
        training = _Training(trainer, check, settings)
        if settings.extra_share and not extra_images:
            training.history.warnings.append(diagnosis.missing_extra_images(settings))
        training.run(checkpoints, progress)
        return training.finish()


class _Training:
    def __init__(self, trainer: Trainer, check: HeldOutCheck | None, settings: TrainSettings) -> None:
        self.trainer, self.check, self.settings = trainer, check, settings
        self.history = History(is_adversarial(trainer.defense))
        self.attacker = attacker_of(trainer.defense) or nn.Module()
        self.stopwatch = Stopwatch()
        # `judged` is the model that is checked and kept.
        self.judged, self.average = trainer.model, nn.Module()
        if settings.average:
            self.average = average = WeightAverage(trainer.model, settings.average)
            self.judged, trainer.after_step = average.module, partial(average.update, trainer.model)
        if settings.compile:
            trainer.compile()

    def run(self, checkpoints: Checkpoints, progress: Callable[[float], None]) -> None:
        settings, history = self.settings, self.history
        if saved := checkpoints.restore():
            self.trainer.load_state_dict(saved["trainer"])
            self.average.load_state_dict(saved["average"])
            history.load_state_dict(saved, keeps_best=settings.keep == "best")
            if any(warning.code == diagnosis.SWITCHED for warning in history.warnings):
                self._attack_in_train_mode()
            log.info("Resuming after epoch %d.", len(history.epochs))
        checkpoints.leave_out_warm_up()
        with curves_in(checkpoints.path.parent, settings, history.epochs) as write_curves:
            for number in range(len(history.epochs) + 1, settings.epochs + 1):
                epoch = self._run_epoch(number)
                log.info("Epoch %d of %d: %s", number, settings.epochs, epoch)
                history.add(epoch, self._weights())
                write_curves(number, epoch)
                if checkpoints.due():
                    state = {"trainer": self.trainer.state_dict(), "average": self.average.state_dict()}
                    checkpoints.save(state | history.state_dict())
                progress(number / settings.epochs)

    def finish(self) -> Trained:
        history, last = self.history, self.settings.epochs
        weights = {history.best: history.best_weights} if history.best_weights else {}
        weights.setdefault(last, deepcopy(self._weights()))
        kept = history.best if self.settings.keep == "best" else last
        self.trainer.model.load_state_dict(weights[kept]["model"])
        result = ModelResult(
            parameters=count_parameters(self.trainer.model),
            epochs=tuple(history.epochs),
            kept_epoch=kept,
            best_epoch=history.best if self.check and history.best_weights else None,
            held_out_loss=self._held_out_loss(),
            warnings=tuple(self._warnings(kept)),
        )
        return Trained(result, weights, self.stopwatch.pace)

    def _held_out_loss(self) -> float | None:
        with suppress(DivergedError):
            if self.check:
                return self.check.measures(self.trainer.model, pgd_steps=self.settings.check_steps).loss
        return None

    def _weights(self) -> Weights:
        return Weights(model=self.judged.state_dict(), attacker=self.attacker.state_dict())

    def _run_epoch(self, number: int) -> Epoch:
        trainer, check, settings = self.trainer, self.check, self.settings
        with self.stopwatch.lap():
            loss = trainer.run_epoch(number - 1)
        if check is None:
            return Epoch(loss=loss, clean=None, robust=None)
        self._watch_for_escape(check, number)
        thorough = settings.check == "thorough"
        robust = check.accuracy(self.judged, pgd_steps=settings.check_steps, small_steps=thorough)
        return Epoch(loss=loss, clean=check.accuracy(self.judged), robust=robust)

    def _watch_for_escape(self, check: HeldOutCheck, number: int) -> None:
        """The warning names the epoch in which the escape began, and is withdrawn if the network recovers."""
        warnings = self.history.warnings
        escape = diagnosis.escape(self.trainer.model, self.trainer.defense, check, self.settings, number)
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

    def _warnings(self, kept: int) -> list[Caveat]:
        trainer, history = self.trainer, self.history
        warnings = diagnosis.short_reach(trainer.defense, trainer.threat) + history.warnings
        if self.check is None:
            return warnings
        kept_epoch = history.epochs[kept - 1]
        if history.adversarial:
            warnings += diagnosis.collapse(history.epochs, kept, history.best)
            warnings += diagnosis.fooled_check(trainer.model, kept_epoch, self.check, self.settings)
        return warnings + diagnosis.near_chance(kept_epoch, self.check)
