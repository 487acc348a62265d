"""Training a fixed network to the end, and keeping its best weights."""

import logging
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from robustbench_nas.attacks.gradient import reach_caveats
from robustbench_nas.attacks.learned.attacker import attacker_of
from robustbench_nas.core.component import Component
from robustbench_nas.core.results import Caveat, Epoch, ModelResult
from robustbench_nas.core.stopwatch import Stopwatch
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.images import Images
from robustbench_nas.data.splits import hold_out
from robustbench_nas.defenses.protocol import Defense, is_adversarial
from robustbench_nas.models.building import count_parameters
from robustbench_nas.training.checkpoints import Checkpoints
from robustbench_nas.training.held_out import HeldOutCheck
from robustbench_nas.training.settings import TrainSettings
from robustbench_nas.training.trainer import Trainer

COLLAPSE = 0.2
log = logging.getLogger("robustbench_nas")


class Trained(NamedTuple):
    result: ModelResult
    attacker: dict[str, Tensor]
    """The weights, at the kept epoch, of the attacker that the defense trained. Most defenses have none."""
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
) -> Trained:
    """Train `model` in place. It ends with the kept epoch's weights."""
    rest, held = hold_out(images, settings.held_out_images(len(images)), derive_seed(seed, "hold out"))
    trainer = Trainer(
        model, rest, defense, threat, settings, epochs=settings.epochs, seed=seed, device=device
    )
    check = HeldOutCheck(held, threat, batch_size=settings.batch_size, seed=seed, device=device)
    adversarial = is_adversarial(trainer.defense)
    attacker = attacker_of(trainer.defense) or nn.Module()
    judged, average = _averaging(trainer, settings.average)
    if settings.compile:
        model.compile()
    epochs: list[Epoch] = []
    kept_state, stopwatch = {}, Stopwatch()
    if saved := checkpoints.restore():
        trainer.load_state_dict(saved["trainer"])
        average.load_state_dict(saved["average"])
        epochs, kept_state = [Epoch(**epoch) for epoch in saved["epochs"]], saved["kept"]
        log.info("Resuming after epoch %d.", len(epochs))

    for number in range(len(epochs), settings.epochs):
        with stopwatch.lap():
            loss = trainer.run_epoch(number)
        robust = check.accuracy(judged, pgd_steps=settings.check_steps)
        epochs.append(Epoch(loss=loss, clean=check.accuracy(judged), robust=robust))
        log.info("Epoch %d of %d: %s", number + 1, settings.epochs, epochs[-1])
        if _kept_epoch(epochs, settings, adversarial) == number:
            kept_state = deepcopy({"model": judged.state_dict(), "attacker": attacker.state_dict()})
        if checkpoints.due():
            history = [epoch.model_dump() for epoch in epochs]
            state = {"trainer": trainer.state_dict(), "average": average.state_dict()}
            checkpoints.save(state | {"epochs": history, "kept": kept_state})
        progress((number + 1) / settings.epochs)

    model.load_state_dict(kept_state["model"])
    kept = _kept_epoch(epochs, settings, adversarial)
    result = ModelResult(
        parameters=count_parameters(model),
        epochs=tuple(epochs),
        kept_epoch=kept + 1,
        warnings=(
            *_short_reach(trainer.defense, threat),
            *(_collapse(epochs, kept) if adversarial else ()),
            *_untrained(epochs[kept], check),
        ),
    )
    return Trained(result, kept_state["attacker"], stopwatch.pace)


def _averaging(trainer: Trainer, decay: float) -> tuple[nn.Module, nn.Module]:
    """The model to check and keep, and the state that its average needs to resume."""
    if not decay:
        return trainer.model, nn.Module()
    average = AveragedModel(trainer.model, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True)
    trainer.after_step = partial(average.update_parameters, trainer.model)
    return average.module, average


def _kept_epoch(epochs: Sequence[Epoch], settings: TrainSettings, adversarial: bool) -> int:
    if settings.keep == "last":
        return len(epochs) - 1
    return max(range(len(epochs)), key=lambda i: (epochs[i].robust if adversarial else 0, epochs[i].clean, i))


def _short_reach(defense: Defense, threat: ThreatModel) -> list[Caveat]:
    steps, step = getattr(defense, "steps", None), getattr(defense, "step", None)
    if not (isinstance(steps, int) and isinstance(step, float) and reach_caveats(steps, step, threat)):
        return []
    message = (
        f"The training attack's steps ({steps} of {step:g}) add up to less than eps ({threat.eps:g}), "
        "so the network met a weaker attack than eps allows. Raise steps or step."
    )
    return [Caveat(code="training-short-reach", message=message)]


def _collapse(epochs: Sequence[Epoch], kept: int) -> list[Caveat]:
    best = 0.0
    for number, epoch in enumerate(epochs, start=1):
        if best - epoch.robust > COLLAPSE:
            message = (
                f"Held-out PGD accuracy fell from {best:.1%} to {epoch.robust:.1%} in epoch {number}: "
                f"it learned to beat its training attack alone. Epoch {kept + 1}'s weights were kept."
            )
            return [Caveat(code="training-collapsed", message=message)]
        best = max(best, epoch.robust)
    return []


def _untrained(kept: Epoch, check: HeldOutCheck) -> list[Caveat]:
    if not check.near_chance(kept.clean):
        return []
    message = (
        f"The kept weights classify only {kept.clean:.1%} of held-out images, which is near chance. "
        "Train for longer, or raise eps_warmup."
    )
    return [Caveat(code="training-near-chance", message=message)]
