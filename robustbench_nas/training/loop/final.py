"""Training a fixed network to the end, and keeping the weights of its best and its last epoch."""

import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from typing import Any, NamedTuple

from torch import nn

from robustbench_nas.attacks.learned.attacker import attacker_of
from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import DivergedError, InputError
from robustbench_nas.core.results import Epoch, ModelResult
from robustbench_nas.core.stopwatch import Stopwatch
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.images import Images
from robustbench_nas.defenses.protocol import is_adversarial
from robustbench_nas.models.borrowing import kept_as_it_is
from robustbench_nas.models.cost import count_parameters
from robustbench_nas.runtime.self_check import proven
from robustbench_nas.runtime.torch_internals import is_batch_norm
from robustbench_nas.training.choosing.defaults import is_large
from robustbench_nas.training.choosing.threshold_stem import threshold_stem
from robustbench_nas.training.loop.batches import first_images
from robustbench_nas.training.loop.checkpoints import Checkpoints
from robustbench_nas.training.loop.curves import Curves
from robustbench_nas.training.loop.examples import Examples
from robustbench_nas.training.loop.history import History, Weights
from robustbench_nas.training.loop.recovery import Recovery
from robustbench_nas.training.settings import TrainSettings
from robustbench_nas.training.step.averaging import WeightAverage
from robustbench_nas.training.trainer import Trainer
from robustbench_nas.training.validation import diagnosis
from robustbench_nas.training.validation.review import Review
from robustbench_nas.training.validation.validator import Validator

log = logging.getLogger("robustbench_nas")
FEWEST_IMAGES = 2000
"""A training on fewer only tries the set-up out. Nothing is expected of its model, so it cannot fail."""


class Trained(NamedTuple):
    result: ModelResult
    weights: dict[int, Weights]
    """Those of the best epoch and of the last, by their numbers."""
    seconds_per_epoch: float | None
    threat: ThreatModel
    """The one under which it was checked."""


def split_for(examples: Examples, settings: TrainSettings, seed: int) -> tuple[Examples, Images | None]:
    """The examples to train on, and the images that are held out."""
    held_out = settings.held_out_images(len(examples.ids))
    return examples.hold_out(held_out, derive_seed(seed, "hold out")) if held_out else (examples, None)


def train(
    model: nn.Module,
    examples: Examples,
    defense: Component,
    threat: ThreatModel,
    settings: TrainSettings,
    *,
    seed: int,
    checkpoints: Checkpoints,
    progress: Callable[[float], None],
    finer: int = 1,
    keeps_defense: bool = False,
    last_check: bool = True,
    **options: Any,
) -> Trained:
    """Train `model` in place. It ends with the kept epoch's weights. The `options` are those of `Trainer`.

    For want of memory, each micro-batch may be cut into `finer` ones. Only a caller that evaluates the model
    itself may leave the `last_check` out.
    """
    examples, held = split_for(examples, settings, seed)
    trainer = Trainer(
        model, examples, defense, threat, settings, epochs=settings.epochs, seed=seed, **options
    )
    with (
        threshold_stem(model) if settings.threshold_stem else nullcontext(),
        proven(model, first_images(examples.images), trainer.device, training=True),
    ):
        training = FinalTraining(trainer, examples.images, held, settings, keeps_defense)
        training.cut_batches(settings.batch_parts, finer)
        if (extra_images := options.get("extra_images")) and extra_images.left_out:
            training.history.warnings.append(diagnosis.leaked_extra_images(extra_images.left_out))
        training.run(checkpoints, progress)
        return training.finish(last_check)


class FinalTraining:
    """Every process runs it and comes to the same decisions. Only the first writes."""

    def __init__(
        self,
        trainer: Trainer,
        images: Images,
        held: Images | None,
        settings: TrainSettings,
        keeps_defense: bool,
    ) -> None:
        self.trainer, self.settings = trainer, settings
        self.history = History(is_adversarial(trainer.defense), smoothed=bool(trainer.threat.smoothing))
        self.validator = Validator(trainer, images, held, settings, self.history)
        self.attacker = attacker_of(trainer.defense) or nn.Module()
        self.stopwatch = Stopwatch()
        self.is_short = settings.epochs * trainer.batches.images < FEWEST_IMAGES
        self.average = WeightAverage(trainer.model, settings) if settings.average else None
        if self.average:
            trainer.after_step = self.average.update
        self.recovery = None
        if settings.recover and not self.is_short:
            self.recovery = Recovery(trainer, self._state, self._go_back_to, keeps_defense=keeps_defense)
        self._last_review: Review | None = None
        self._ran_out_of_memory = False

    def cut_batches(self, parts: int, finer: int = 1) -> None:
        """Have at least so many micro-batches, and equally many in each process."""
        trainer, processes = self.trainer, self.trainer.group.size
        trainer.parts = max(trainer.parts, finer * processes * math.ceil(parts / processes))
        self._ran_out_of_memory |= finer > 1
        if self.settings.sync_batch_norm and self.settings.batch_size < 2 * trainer.parts:
            raise InputError(
                f"train.sync_batch_norm needs two images in each of a batch's {trainer.parts} parts."
            )

    def run(self, checkpoints: Checkpoints, progress: Callable[[float], None]) -> None:
        """Train the epochs that are left. The curves go beside the checkpoint."""
        settings, history, writes = self.settings, self.history, self.trainer.group.rank == 0
        if saved := checkpoints.restore():
            self._load(saved)
            if self.recovery:
                self.recovery.load_state_dict(saved["recovery"])
            # Batch norm should go on with batches of the size that it has had.
            self.cut_batches(saved["parts"])
            self._ran_out_of_memory |= saved["ran out of memory"]
            self.validator.switch_mode_if_warned()
            log.info("Resuming after epoch %d.", len(history.epochs))
        checkpoints.leave_out_warm_up()
        with Curves(checkpoints.path.parent, settings) as curves:
            while (number := len(history.epochs) + 1) <= settings.epochs:
                self._advance(number)
                if writes:
                    curves.write(history.epochs)
                    if checkpoints.due():
                        self._save(checkpoints)
                    progress(len(history.epochs) / settings.epochs)

    def finish(self, last_check: bool) -> Trained:
        trainer, history, validator, last = self.trainer, self.history, self.validator, self.settings.epochs
        weights = {history.best: history.best_weights} if history.best_weights else {}
        if last not in weights:
            weights[last] = self._weights()
        kept = self._kept_epoch()
        with kept_as_it_is(trainer.model):
            trainer.model.load_state_dict(weights[kept]["model"])
            loss, review = validator.held_out_loss(kept), self._last_review if kept == last else None
            if last_check and review is None:
                review = validator.review(thorough=True)
        warnings, failure = validator.warnings(kept) + (self.recovery.warnings if self.recovery else []), None
        warnings += (
            diagnosis.of_the_kept_weights(review, trainer.threat, is_short=self.is_short) if review else []
        )
        if self._ran_out_of_memory and any(map(is_batch_norm, trainer.model.modules())):
            warnings.append(diagnosis.smaller_parts(trainer.parts))
        if review and not self.is_short:
            failure = diagnosis.uselessness(
                review, trainer.threat, was_strengthened=trainer.adjustment.added_steps > 0
            )
        result = ModelResult(
            parameters=count_parameters(trainer.model),
            epochs=tuple(history.epochs),
            kept_epoch=kept,
            best_epoch=history.best if validator.held_out and history.best_weights else None,
            held_out_loss=loss,
            processes=trainer.group.size,
            batch_parts=trainer.parts,
            failure=failure,
            warnings=tuple(warnings),
        )
        trainer.model.train().load_state_dict(weights[kept]["model"])
        return Trained(result, weights, self.stopwatch.pace, trainer.threat)

    def _kept_epoch(self) -> int:
        if self.settings.keep == "last" or not self.validator.held_out:
            return self.settings.epochs
        if self.settings.keep == "best":
            return self.history.best
        return self.history.last_unless_worse(self.validator.held_out)

    def _state(self) -> dict[str, Any]:
        average = self.average.state_dict() if self.average else {}
        return {"trainer": self.trainer.state_dict(), "average": average} | self.history.state_dict()

    def _save(self, checkpoints: Checkpoints) -> None:
        recovery = self.recovery and self.recovery.state_dict()
        parts = {"parts": self.trainer.parts, "ran out of memory": self._ran_out_of_memory}
        checkpoints.save(self._state() | {"recovery": recovery} | parts)

    def _load(self, state: dict[str, Any]) -> None:
        self.trainer.load_state_dict(state["trainer"])
        if self.average:
            self.average.load_state_dict(state["average"])
        self.history.load_state_dict(state)

    def _go_back_to(self, state: dict[str, Any]) -> None:
        """The warnings stay, as does a switch of the attack's mode that one of them tells of."""
        self._load(state | {"warnings": self.history.state_dict()["warnings"]})

    def _averaged(self) -> AbstractContextManager[None]:
        """Meanwhile the model has the weights that are checked and kept."""
        return self.average.applied() if self.average else nullcontext()

    def _weights(self) -> Weights:
        with self._averaged():
            state = self.trainer.model.train().state_dict()
            return deepcopy(Weights(model=state, attacker=self.attacker.state_dict()))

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
        trainer = self.trainer
        with self.stopwatch.lap():
            loss = trainer.run_epoch(number - 1)
        self.validator.compare_modes(number)
        with self._averaged():
            return self.validator.epoch(number, loss).model_copy(update={"logged": trainer.logged})

    def _go_back_if_failed(self, number: int) -> None:
        recovery, is_last = self.recovery, number == self.settings.epochs
        fall = diagnosis.fall(self.history, self.validator.held_out)
        if not (recovery and recovery.is_due(number, has_fallen=bool(fall and recovery.can_strengthen))):
            return
        with self._averaged():
            # Under a small eps, a network hardly ever hides from PGD what other attacks would find.
            review = self.validator.review(thorough=is_last or is_large(self.trainer.threat))
        if review and review.answers.is_constant and review.answers.is_at_chance:
            recovery.go_back(number, "unstable", "the network gave one answer for all images")
        elif recovery.can_strengthen and (
            sign := fall
            or (review and diagnosis.overfitting(review, self.trainer.threat, recovery.to_beat(is_last)))
        ):
            recovery.go_back(number, "overfitted", sign)
        else:
            recovery.approve(number, review.robustness.strong if review and review.robustness else 0.0)
            self._last_review = review if is_last else None
