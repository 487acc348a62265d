"""Mixup (Zhang et al. 2018) and CutMix (Yun et al. 2019), with random numbers that were drawn ahead.

timm's `Mixup` draws from NumPy's global generator inside the step, and loops over the images on the host.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from robustbench_nas.data.augment import in_boxes


@dataclass(frozen=True, kw_only=True)
class Mixing:
    """Each image takes a Beta(alpha, alpha) fraction of the one before it. Given both, half use each."""

    mixup: float
    cutmix: float

    def draw(self, count: int, height: int, width: int, seed: int) -> Tensor:
        """Draws each image's fraction to blend in, and the four edges of the box to paste."""
        random = np.random.default_rng(seed)
        pastes = random.random(count) < (0.5 if self.mixup and self.cutmix else bool(self.cutmix))
        alpha = np.where(pastes, self.cutmix, self.mixup)
        fraction = random.beta(alpha, alpha)
        columns = [fraction * ~pastes]
        for length in (height, width):
            centre, half = random.integers(length, size=count), length * np.sqrt(fraction) * pastes // 2
            columns += [centre - half, centre + half]
        return torch.from_numpy(np.stack(columns, 1)).float()

    def apply(self, x: Tensor, probabilities: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mixed images, and class probabilities in the fractions that their pixels came in."""
        blend, *box = draws.unbind(1)
        taken = torch.where(in_boxes(x, *box), 1, blend.view(-1, 1, 1, 1))
        fraction = taken.flatten(1).mean(1, keepdim=True)
        return x.lerp(x.roll(1, 0), taken), probabilities.lerp(probabilities.roll(1, 0), fraction)
