"""What a training step minimises: the defense's loss, with smoothed labels and perturbed weights if set."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.defenses.protocol import Defense, TwoPartDefense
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


def batch_loss(
    defense: Defense,
    model: nn.Module,
    batch: Batch,
    threat: ThreatModel,
    generator: ImageGenerator,
    settings: LoopSettings,
    classes: int,
) -> Callable[[], Tensor]:
    """A function that gives the loss at the model's weights of the moment."""
    x, y, _ = batch
    if not _keys_that_need_two_parts(settings):
        return partial(defense, model, x, y, threat, generator)
    assert isinstance(defense, TwoPartDefense)
    # The attack gets unsmoothed labels. On smoothed ones it would make a confident model more confident.
    x_adv = defense.make_examples(model, x, y, threat, generator)
    if smoothing := settings.label_smoothing:
        y = (1 - smoothing) * (y if settings.mixes_images else one_hot(y, classes)) + smoothing / classes
    return partial(defense.training_loss, model, x, x_adv, y)


def _keys_that_need_two_parts(settings: LoopSettings) -> dict[str, str]:
    """Each such key that is set, and the key that turns it off."""
    keys = {key: key for key in ("label_smoothing", "mixup", "cutmix") if getattr(settings, key)}
    return keys | ({"awp_from": "awp"} if settings.awp and settings.awp_from is not None else {})
