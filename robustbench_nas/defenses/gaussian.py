"""Training under Gaussian noise, for a model that is to be smoothed."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.losses import cross_entropy
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import Count, NonNegative, Positive

_ENTROPY_WEIGHT = 0.5


@dataclass(frozen=True, kw_only=True)
class Gaussian:
    """Cross-entropy on noisy copies (Cohen et al. 2019), which should also agree (Jeong and Shin 2020)."""

    adversarial: ClassVar[bool] = False
    sigma: Positive = 0.25
    consistency: NonNegative = 5.0
    """The weight of each copy's divergence from their mean prediction. With 0, only the noise is left."""
    copies: Count = 2

    @property
    def smoothing_sigma(self) -> float:
        return self.sigma

    def __call__(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        logits = [model(x + self.sigma * generator.normal(*x.shape[1:])) for _ in range(self.copies)]
        loss = torch.stack([cross_entropy(one, y) for one in logits]).mean()
        if not self.consistency:
            return loss
        each = torch.stack(logits).log_softmax(2)
        mean = each.logsumexp(0) - math.log(self.copies)
        divergence = (mean.exp() * (mean - each)).sum(2).mean()
        # Copies would also agree by all being unsure, so their mean's entropy counts too.
        entropy = -(mean.exp() * mean).sum(1).mean()
        return loss + self.consistency * divergence + _ENTROPY_WEIGHT * entropy
