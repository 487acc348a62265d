"""Held-out checks of a network that is to be smoothed. Noisy copies take the place of PGD."""

from typing import Any

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.losses import cross_entropy
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.images import Images
from robustbench_nas.training.validation.held_out import HeldOutCheck

_COPIES = 32


class SmoothedCheck(HeldOutCheck):
    """An image counts as robust if as large a part of its copies is right as a certificate needs."""

    def accuracy(self, model: nn.Module, *, pgd_steps: int, small_steps: bool = False) -> float:
        return self.measures(model, pgd_steps=pgd_steps).robust

    def _predicted(self, model: nn.Module, x: Tensor, generator: ImageGenerator) -> Tensor:
        return _commonest(self._noisy_logits(model, x, generator))

    def _measured(
        self, model: nn.Module, steps: int, x: Tensor, y: Tensor, generator: ImageGenerator
    ) -> list[Tensor]:
        assert self.threat.smoothing
        logits = self._noisy_logits(model, x, generator)
        robust = (logits.argmax(2) == y).float().mean(0) >= self.threat.smoothing.needed(self.threat.eps)
        loss = torch.stack([cross_entropy(one, y) for one in logits]).mean(0)
        return [(_commonest(logits) == y).float(), robust.float(), loss]

    @torch.no_grad()
    def _noisy_logits(self, model: nn.Module, x: Tensor, generator: ImageGenerator) -> Tensor:
        assert self.threat.smoothing
        sigma = self.threat.smoothing.sigma
        return torch.stack([model(x + sigma * generator.normal(*x.shape[1:])) for _ in range(_COPIES)])


def held_out_check(images: Images, threat: ThreatModel, **options: Any) -> HeldOutCheck:
    return (SmoothedCheck if threat.smoothing else HeldOutCheck)(images, threat, **options)


def _commonest(logits: Tensor) -> Tensor:
    return nn.functional.one_hot(logits.argmax(2), logits.shape[2]).sum(0).argmax(1)
