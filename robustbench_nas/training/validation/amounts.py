"""How much a training checks. The checks follow these amounts, and the training's cost counts them."""

import math
from bisect import bisect_left
from collections.abc import Iterator

from robustbench_nas.attacks.cascade.attack import Cascade
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.defenses.protocol import Defense, is_adversarial
from robustbench_nas.training.choosing.defaults import is_large
from robustbench_nas.training.settings import TrainSettings

PGD_STEPS, SMALL_STEPS, SHORT_CASCADE = 10, 40, Cascade(effort=0.3)
CLASSIFIED = 512
"""How many clean images a review classifies."""
_FEWEST_CHECKED, _TRAINED_FOR_EACH_CHECKED = 64, 48
_FEWEST_REVIEWED, _MOST_REVIEWED, _TRAINED_FOR_EACH_REVIEWED = 16, 128, (1000, 100)
_MOST_REVIEWS, _FEWEST_IMAGES_BETWEEN = 10, 20_000


def checked_images(settings: TrainSettings, held_out: int, epoch_images: int) -> int:
    """Returns how many held-out images are checked after an epoch."""
    if not _only_watches(settings):
        return held_out
    return min(held_out, max(_FEWEST_CHECKED, epoch_images // _TRAINED_FOR_EACH_CHECKED))


def is_attacked_after(number: int, settings: TrainSettings, checked: int, epoch_images: int) -> bool:
    """Says whether that epoch has such a check. Very short epochs take turns, and the last always has one."""
    return (settings.epochs - number) % _epochs_between_checks(settings, checked, epoch_images) == 0


def _epochs_between_checks(settings: TrainSettings, checked: int, epoch_images: int) -> int:
    return max(1, checked * _TRAINED_FOR_EACH_CHECKED // epoch_images) if _only_watches(settings) else 1


def _only_watches(settings: TrainSettings) -> bool:
    """Where the check only looks out for a failure, it stays in proportion to the training."""
    return settings.keep == "auto" and settings.check == "quick"


def reviewed_images(trained: int) -> list[int]:
    """Returns how many images a review attacks at first, and then if those give cause for doubt."""
    return sorted(
        {min(max(_FEWEST_REVIEWED, trained // each), _MOST_REVIEWED) for each in _TRAINED_FOR_EACH_REVIEWED}
    )


def epochs_between_reviews(epochs: int, epoch_images: int) -> int:
    return max(epochs // _MOST_REVIEWS, math.ceil(_FEWEST_IMAGES_BETWEEN / epoch_images))


def checking_passes(
    settings: TrainSettings, defense: Defense, threat: ThreatModel, held_out: int, epoch_images: int
) -> Iterator[tuple[int, float]]:
    """Yields each check's images, and the gradient passes for one of them, if the training goes well."""
    epochs, checked = settings.epochs, checked_images(settings, held_out, epoch_images)
    rising = bisect_left(range(1, epochs + 1), 1.0, key=lambda number: settings.eps_fraction(number / epochs))
    stride, steps = _epochs_between_checks(settings, checked, epoch_images), settings.check_steps + 0.8
    checks = math.ceil(epochs / stride)
    yield checked, 0.4 * epochs + checks * (steps + SMALL_STEPS * (settings.check == "thorough"))
    if getattr(defense, "mode", None) == "eval":
        yield min(checked, 2 * settings.batch_size), math.ceil((epochs - rising) / stride) * steps
    stride = epochs_between_reviews(epochs, epoch_images)
    earlier = settings.recover * max(0, (epochs - 1) // stride - rising // stride)
    yield min(CLASSIFIED, held_out or CLASSIFIED), 0.4 * (earlier + 1)
    if is_adversarial(defense):
        own = count if isinstance(count := getattr(defense, "steps", 1), int) else 1
        closer = (1 + earlier * is_large(threat)) * (PGD_STEPS + SMALL_STEPS + SHORT_CASCADE.passes)
        yield reviewed_images(epochs * epoch_images)[0], (earlier + 1) * (PGD_STEPS + own + 1) + closer
