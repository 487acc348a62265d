"""What a training step minimises: the defense's loss, with smoothed labels and a stronger attack if set."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.losses import cross_entropy
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.defenses.adversarial import pgd_examples
from robustbench_nas.defenses.protocol import Defense, TwoPartDefense, TwoPartLoss, attacked_in
from robustbench_nas.defenses.starts import patches_start
from robustbench_nas.training.batches import Batch, one_hot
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
    model: nn.Module
    settings: LoopSettings
    classes: int
    frozen_in_attacks: Sequence[nn.Parameter] = ()
    """A compiled graph computes the gradient of every weight that has one, whether it is wanted or not."""

    def of(
        self, batch: Batch, threat: ThreatModel, generator: ImageGenerator, added_steps: int
    ) -> Callable[[], Tensor]:
        """A function that gives the loss at the model's weights of the moment."""
        defense, model, settings, (x, y, _) = self.defense, self.model, self.settings, batch
        attack = partial(self._examples, x, y, threat, generator, added_steps)
        if not _keys_that_need_two_parts(settings):
            if not (added_steps or (self.frozen_in_attacks and isinstance(defense, TwoPartLoss))):
                return partial(defense, model, x, y, threat, generator)
            assert isinstance(defense, TwoPartDefense)
            return lambda: defense.training_loss(model, x, attack(), y)
        assert isinstance(defense, TwoPartDefense)
        # The attack gets unsmoothed labels. On smoothed ones it would make a confident model more confident.
        x_adv, targets = attack(), y
        if smoothing := settings.label_smoothing:
            hard = y if settings.mixes_images else one_hot(y, self.classes)
            targets = (1 - smoothing) * hard + smoothing / self.classes
        return partial(defense.training_loss, model, x, x_adv, targets)

    def _examples(
        self, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator, added_steps: int
    ) -> Tensor:
        """With `added_steps`, each image gets the worse of the defense's example and one of that much PGD."""
        model = self.model
        assert isinstance(self.defense, TwoPartDefense)
        with _frozen(self.frozen_in_attacks):
            own = self.defense.make_examples(model, x, y, threat, generator)
            if not added_steps:
                return own
            with attacked_in("batch", model), torch.no_grad():
                other = pgd_examples(model, x, y, threat, generator, steps=added_steps, start=patches_start)
                is_worse = cross_entropy(model(other), y) > cross_entropy(model(own), y)
        return torch.where(is_worse.view(-1, 1, 1, 1), other, own)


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
