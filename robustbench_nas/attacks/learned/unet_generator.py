"""L2LDA's attack (Jang et al. 2019): a small U-Net proposes each step, and noise varies its proposals."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robustbench_nas.attacks.ascent import Loss
from robustbench_nas.attacks.learned.attacker import LearnedAttacker
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import ThreatModel

_NOISE, _LABEL_BITS = 16, 10
_ASCENT = 3.0  # With this weight on the gradient, the untrained generator acts as gradient ascent.


class _Context(NamedTuple):
    x: Tensor
    label_bits: Tensor
    noise: Tensor


class UNetGenerator(LearnedAttacker):
    """It sees one colour channel at a time and the label in binary, so that it fits any dataset."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.entry = nn.Conv2d(3, width, 3, padding=1)
        self.down = nn.Conv2d(width, 2 * width, 3, stride=2, padding=1)
        self.condition = nn.Linear(_LABEL_BITS + _NOISE, 2 * width)
        self.middle = nn.Conv2d(2 * width, width, 3, padding=1)
        self.exit = nn.Conv2d(2 * width, 1, 3, padding=1)

    def first_state(self, x: Tensor, y: Tensor, generator: ImageGenerator) -> _Context:
        bits = (y[:, None] >> torch.arange(_LABEL_BITS, device=y.device)) & 1
        return _Context(x, bits.to(x), generator.normal(_NOISE).to(x))

    def forward(self, gradient: Tensor, perturbation: Tensor, context: _Context) -> tuple[Tensor, _Context]:
        near = self.entry(torch.stack([context.x, gradient, perturbation], 2).flatten(0, 1)).relu()
        condition = self.condition(torch.cat([context.label_bits, context.noise], 1))
        far = self.down(near) + condition.repeat_interleave(gradient.shape[1], 0)[:, :, None, None]
        far = F.interpolate(self.middle(far.relu()).relu(), near.shape[2:])
        correction = self.exit(torch.cat([near, far], 1)).view_as(gradient)
        return torch.tanh(_ASCENT * gradient + correction), context

    def unroll(
        self,
        loss: Loss,
        x: Tensor,
        y: Tensor,
        threat: ThreatModel,
        generator: ImageGenerator,
        *,
        steps: int,
        step: float,
        diversity: float,
    ) -> tuple[Tensor, Tensor]:
        """The end of one path, and the objective: the loss along two paths, plus how far they part."""
        first, second = (self.first_state(x, y, generator) for _ in range(2))
        paths = [self.path(loss, x, x, state, threat, steps=steps, step=step) for state in (first, second)]
        noise_apart = (first.noise - second.noise).abs().sum(1)
        objective = x.new_zeros(())
        for (one, one_gain), (other, other_gain) in zip(*paths, strict=True):
            apart = ((one - other).abs().flatten(1).sum(1) / noise_apart).mean()
            objective = objective + (one_gain + other_gain) / 2 + diversity * apart / steps
        return one.detach(), objective
