"""Training a fixed network to the end, and keeping the weights of its best and its last epoch."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import nn

from robustbench_nas.attacks.learned.attacker import attacker_of
from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import DivergedError
from robustbench_nas.core.results import Epoch, ModelResult
from robustbench_nas.core.stopwatch import Stopwatch
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.images import Images
from robustbench_nas.data.reading.extra_images import ExtraImages
from robustbench_nas.data.splits import hold_out
from robustbench_nas.defenses.protocol import Defense, is_adversarial
from robustbench_nas.models.borrowing import kept_as_it_is
from robustbench_nas.models.cost import count_parameters
from robustbench_nas.runtime.self_check import proven
from robustbench_nas.training import diagnosis
from robustbench_nas.training.averaging import WeightAverage
from robustbench_nas.training.batches import ExtraShare, first_images
from robustbench_nas.training.checkpoints import Checkpoints
from robustbench_nas.training.curves import curves_in
from robustbench_nas.training.defaults import is_large
from robustbench_nas.training.history import History, Weights
from robustbench_nas.training.parts import Sharing
from robustbench_nas.training.recovery import Recovery
from robustbench_nas.training.review import Review
from robustbench_nas.training.settings import TrainSettings
from robustbench_nas.training.threshold_stem import threshold_stem
from robustbench_nas.training.trainer import Trainer
from robustbench_nas.training.view import View
from robustbench_nas.training.watch import Watch

log = logging.getLogger("robustbench_nas")
FEWEST_IMAGES = 2000
"""A training on fewer only tries the set-up out. Nothing is expected of its model, so it cannot fail."""


class Trained(NamedTuple):
    result: ModelResult
    weights: dict[int, Weights]
    """Those of the best epoch and of the last, by their numbers."""
    seconds_per_epoch: float | None
    failure: str | None
    """Why the kept weights are useless, if they are."""


def split_for(images: Images, settings: TrainSettings, seed: int) -> tuple[Images, Images | None]:
    """The images to train on, and those that are held out."""
    held_out = settings.held_out_images(len(images))
    return hold_out(images, held_out, derive_seed(seed, "hold out")) if held_out else (images, None)


def train(
    *arguments: Any,
    checkpoints: Checkpoints,
    progress: Callable[[float], None],
    last_check: bool = True,
    **options: Any,
) -> Trained:
    """The other arguments are those of `prepared`."""
    with prepared(*arguments, **options) as training:
        return training.lead(checkpoints, progress, last_check)


@contextmanager
def prepared(
    model: nn.Module,
    images: Images,
    defense: Component,
    threat: ThreatModel,
    settings: TrainSettings,
    *,
    seed: int,
    device: torch.device,
    classes: int | None = None,
    extra_images: ExtraImages | None = None,
    view: View = View(),  # noqa: B008 (It is frozen.)
    keeps_scales: bool = False,
    wrapper: Defense | None = None,
    sharing: Sharing | None = None,
) -> Iterator["FinalTraining"]:
    """A training of `model`, in place."""
    images, held = split_for(images, settings, seed)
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
        sharing=sharing,
    )
    with (
        threshold_stem(model) if settings.threshold_stem else nullcontext(),
        proven(model, first_images(images), device, training=True),
    ):
        training = FinalTraining(trainer, images, held, settings)
        if extra_images and extra_images.left_out:
            training.history.warnings.append(diagnosis.leaked_extra_images(extra_images.left_out))
        yield training


class FinalTraining:
    def __init__(
        self, trainer: Trainer, images: Images, held: Images | None, settings: TrainSettings
    ) -> None:
        self.trainer, self.settings = trainer, settings
        self.history = History(is_adversarial(trainer.defense))
        self.watch = Watch(trainer, images, held, settings, self.history)
        self.attacker = attacker_of(trainer.defense) or nn.Module()
        self.stopwatch = Stopwatch()
        self.is_short = settings.epochs * trainer.images < FEWEST_IMAGES
        self.average = WeightAverage(trainer.model, settings) if settings.average else None
        if self.average:
            trainer.after_step = self.average.update
        recovers = settings.recover and not self.is_short
        self.recovery = Recovery(trainer, self._state, self._go_back_to) if recovers else None
        self._last_review: Review | None = None
        self._most_parts, self._norms_saw_less = trainer.cut.count, trainer.norms_see_less
        if settings.compile:
            trainer.compile()

    def lead(self, checkpoints: Checkpoints, progress: Callable[[float], None], last_check: bool) -> Trained:
        """The model ends with the kept epoch's weights. Curves go beside the checkpoint.

        Only a caller that judges the model itself may leave the `last_check` out.
        """
        self._run(checkpoints, progress)
        return self._finish(checkpoints, last_check)

    def follow(self) -> None:
        """Take part in the leader's epochs and checks, from its state. It alone decides and saves."""
        while order := self.trainer.team.hear():
            if "state" in order:
                self.trainer.take_briefing(order)
            elif "check" in order:
                self.watch.checks.follow(order)
            else:
                with suppress(DivergedError):
                    self.trainer.run_epoch(order["epoch"])

    def _run(self, checkpoints: Checkpoints, progress: Callable[[float], None]) -> None:
        settings, history = self.settings, self.history
        if saved := checkpoints.restore():
            self._load(saved)
            if self.recovery:
                self.recovery.load_state_dict(saved["recovery"])
            parts, saw_less = saved.get("parts", (1, False))
            self._most_parts = max(self._most_parts, parts)
            self._norms_saw_less |= saw_less
            self.watch.switch_mode_if_escaped()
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

    def _finish(self, checkpoints: Checkpoints, last_check: bool) -> Trained:
        trainer, history, watch, last = self.trainer, self.history, self.watch, self.settings.epochs
        weights = {history.best: history.best_weights} if history.best_weights else {}
        if last not in weights:
            weights[last] = self._weights()
        kept = self._kept_epoch()
        with kept_as_it_is(trainer.model):
            trainer.model.load_state_dict(weights[kept]["model"])
            loss, review = watch.held_out_loss(), self._last_review if kept == last else None
            if last_check and review is None:
                review = watch.review(thorough=True)
        warnings = watch.warnings(kept) + (self.recovery.warnings if self.recovery else [])
        warnings += diagnosis.of_the_kept_weights(review, is_short=self.is_short) if review else []
        if self._norms_saw_less:
            warnings.append(diagnosis.smaller_parts(self._most_parts))
        failure = None
        if review and not self.is_short:
            failure = diagnosis.uselessness(
                review, trainer.threat, was_strengthened=trainer.adjustment.added_steps > 0
            )
        if failure:
            self._save(checkpoints)  # The same command then fails at once, and not after another training.
        result = ModelResult(
            parameters=count_parameters(trainer.model),
            epochs=tuple(history.epochs),
            kept_epoch=kept,
            best_epoch=history.best if watch.held_out and history.best_weights else None,
            held_out_loss=loss,
            processes=trainer.team.size,
            batch_parts=self._most_parts,
            warnings=tuple(warnings),
        )
        trainer.model.train().load_state_dict(weights[kept]["model"])
        return Trained(result, weights, self.stopwatch.pace, failure)

    def _kept_epoch(self) -> int:
        if self.settings.keep == "last" or not self.watch.held_out:
            return self.settings.epochs
        if self.settings.keep == "best":
            return self.history.best
        return self.history.last_unless_worse(self.watch.held_out)

    def _state(self) -> dict[str, Any]:
        average = self.average.state_dict() if self.average else {}
        return {"trainer": self.trainer.state_dict(), "average": average} | self.history.state_dict()

    def _save(self, checkpoints: Checkpoints) -> None:
        recovery = self.recovery and self.recovery.state_dict()
        checkpoints.save(
            self._state() | {"recovery": recovery, "parts": (self._most_parts, self._norms_saw_less)}
        )

    def _load(self, state: dict[str, Any]) -> None:
        self.trainer.load_state_dict(state["trainer"])
        if self.average:
            self.average.load_state_dict(state["average"])
        self.history.load_state_dict(state)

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
        trainer.brief_team(to_train=True)
        trainer.team.tell({"epoch": number - 1})
        with self.stopwatch.lap():
            loss = trainer.run_epoch(number - 1)
        self.watch.for_escape(number)
        with self._judged():
            return self.watch.epoch(number, loss).model_copy(update={"logged": trainer.logged})

    def _go_back_if_failed(self, number: int) -> None:
        recovery, is_last = self.recovery, number == self.settings.epochs
        fall = diagnosis.fall(self.history, self.watch.held_out)
        if not (recovery and recovery.is_due(number, has_fallen=bool(fall and recovery.can_strengthen))):
            return
        with self._judged():
            # Under a small eps, a network hardly ever hides from PGD what other attacks would find.
            review = self.watch.review(thorough=is_last or is_large(self.trainer.threat))
        if review and review.answers.is_constant and review.answers.is_at_chance:
            recovery.go_back(number, "unstable", "the network gave one answer for all images")
        elif recovery.can_strengthen and (
            sign := fall
            or (review and diagnosis.fooling(review, self.trainer.threat, recovery.to_beat(is_last)))
        ):
            recovery.go_back(number, "fooled", sign)
        else:
            recovery.approve(number, review.robustness.strong if review and review.robustness else 0.0)
            self._last_review = review if is_last else None
