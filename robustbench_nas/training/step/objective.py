"""What a training step minimises: the defense's loss, with smoothed labels and a stronger attack if set."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.losses import cross_entropy
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.errors import InputError, PluginError
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.defenses.adversarial import pgd_examples
from robustbench_nas.defenses.protocol import Defense, TwoPartDefense, TwoPartLoss, attacked_in
from robustbench_nas.defenses.starts import patches_start
from robustbench_nas.training.loop.batches import Batch, one_hot
from robustbench_nas.training.settings import LoopSettings


def check_defense(defense: Defense, name: str, settings: LoopSettings) -> None:
    """Refuse settings that `defense` cannot follow."""
    if (keys := _keys_that_need_two_parts(settings)) and not isinstance(defense, TwoPartDefense):
        turned_off = " and ".join(f"{key} = 0" for key in keys.values())
        raise InputError(
            f"The defense {name!r} cannot train with {' or '.join(keys)}, which needs its attack apart from "
            f"its loss. Set {turned_off}, or give the defense the methods make_examples and training_loss."
        )


@dataclass
class Objective:
    defense: Defense
    name: str
    model: nn.Module
    settings: LoopSettings
    classes: int
    added_steps: int = 0
    """If set, each image gets the worse of the defense's example and one from so many steps of PGD."""
    frozen_in_attacks: Sequence[nn.Parameter] = ()
    """A compiled graph computes the gradient of every weight that has one, whether it is wanted or not."""

    def examples(self, batch: Batch, threat: ThreatModel, generator: ImageGenerator) -> Tensor | None:
        """The attacked images, or None if the defense is to make them itself as it computes its loss."""
        defense, model, (x, y, _) = self.defense, self.model, batch
        if not (
            isinstance(defense, TwoPartLoss) or self.added_steps or _keys_that_need_two_parts(self.settings)
        ):
            return None
        with _frozen(self.frozen_in_attacks):
            own = cast(TwoPartDefense, defense).make_examples(model, x, y, threat, generator)
            if not self.added_steps:
                return own
            with attacked_in("batch", model), torch.no_grad():
                other = pgd_examples(
                    model, x, y, threat, generator, steps=self.added_steps, start=patches_start
                )
                is_worse = cross_entropy(model(other), y) > cross_entropy(model(own), y)
        return torch.where(is_worse.view(-1, 1, 1, 1), other, own)

    def loss(
        self, batch: Batch, examples: Tensor | None, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        settings, (x, y, _) = self.settings, batch
        # The attack got unsmoothed labels. On smoothed ones it would make a confident model more confident.
        if smoothing := settings.label_smoothing:
            y = (1 - smoothing) * (
                y if settings.mixes_images else one_hot(y, self.classes)
            ) + smoothing / self.classes
        if examples is None:
            loss = self.defense(self.model, x, y, threat, generator)
        else:
            loss = cast(TwoPartDefense, self.defense).training_loss(self.model, x, examples, y)
        if not (isinstance(loss, Tensor) and loss.dim() == 0 and loss.requires_grad):
            raise PluginError(f"The defense {self.name!r} must return one differentiable loss.")
        return loss


@contextmanager
def _frozen(weights: Sequence[nn.Parameter]) -> Iterator[None]:
    trained = [weight.requires_grad_(False) for weight in weights if weight.requires_grad]
    try:
        yield
    finally:
        for weight in trained:
            weight.requires_grad_()


def _keys_that_need_two_parts(settings: LoopSettings) -> dict[str, str]:
    """Each such key that is set, and the key that turns it off."""
    keys = {key: key for key in ("label_smoothing", "mixup", "cutmix") if getattr(settings, key)}
    return keys | ({"awp_from": "awp"} if settings.awp and settings.awp_from is not None else {})
