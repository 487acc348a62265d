"""An attack whose steps come from a small RNN, run on each pixel alone (Xiong and Hsieh 2020)."""

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.ascent import Loss
from robustbench_nas.attacks.learned.attacker import LearnedAttacker
from robustbench_nas.core.threat import ThreatModel


class RNNOptimizer(LearnedAttacker):
    """h' = tanh(Ug + Wh), step = tanh(Vh'). It starts as gradient ascent, so it is never a weak attack."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.input_weights = nn.Parameter(1 + 0.1 * torch.randn(hidden, 1))
        self.recurrent_weights = nn.Parameter(0.01 * torch.randn(hidden, hidden))
        self.output_weights = nn.Parameter((3 + 0.3 * torch.randn(1, hidden)) / hidden)

    def forward(self, gradient: Tensor, _: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        drive = self.input_weights * gradient.reshape(1, -1)
        state = torch.tanh(drive if state is None else torch.addmm(drive, self.recurrent_weights, state))
        return torch.tanh(self.output_weights @ state).reshape(gradient.shape), state

    def unroll(
        self, loss: Loss, x: Tensor, start: Tensor, threat: ThreatModel, *, steps: int, step: float
    ) -> tuple[Tensor, Tensor]:
        """The last iterate, and a scalar whose gradient in our weights is that of Σ t·mean loss(xₜ)."""
        points, gains = zip(*self.path(loss, x, start, None, threat, steps=steps, step=step), strict=True)
        return points[-1].detach(), torch.stack([t * gain for t, gain in enumerate(gains, start=1)]).sum()
