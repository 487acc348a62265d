"""An attack whose steps come from a small RNN, run on each pixel alone (Xiong and Hsieh 2020)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from robustbench_nas.core.threat import ThreatModel, per_image

# Sign steps are best in L-infinity, so there the input keeps only a trace of the gradient's size.
_LINF_COMPRESSION = 0.1


class RNNOptimizer(nn.Module):
    """h' = tanh(Ug + Wh), step = tanh(Vh'). It starts as gradient ascent, so it is never a weak attack."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.input_weights = nn.Parameter(1 + 0.1 * torch.randn(hidden, 1))
        self.recurrent_weights = nn.Parameter(0.01 * torch.randn(hidden, hidden))
        self.output_weights = nn.Parameter((3 + 0.3 * torch.randn(1, hidden)) / hidden)

    def forward(self, gradient: Tensor, state: Tensor | None, threat: ThreatModel) -> tuple[Tensor, Tensor]:
        """A step of at most unit norm, and the next state."""
        drive = self.input_weights * _scaled(gradient, threat).reshape(1, -1)
        state = torch.tanh(drive if state is None else torch.addmm(drive, self.recurrent_weights, state))
        step = torch.tanh(self.output_weights @ state).reshape(gradient.shape)
        return (step if threat.norm == "linf" else threat.steepest(step)), state

    def unroll(
        self,
        loss: Callable[[Tensor], Tensor],
        x: Tensor,
        start: Tensor,
        threat: ThreatModel,
        *,
        steps: int,
        step: float,
    ) -> tuple[Tensor, Tensor]:
        """The last iterate, and a scalar whose gradient in our weights is that of Σ t·mean loss(xₜ).

        Σ t·⟨gₜ, xₜ⟩ with each gₜ held fixed has that gradient. The attack computes all but the last gₜ
        anyway, so learning costs one more pass through the classifier, not `steps` more.
        """
        x_adv, state, gain = start, None, x.new_zeros(())
        gradient = _input_gradient(loss, x_adv)
        for t in range(1, steps + 1):
            direction, state = self(gradient, state, threat)
            x_adv = threat.project(x_adv + step * direction, x)
            gradient = _input_gradient(loss, x_adv)
            gain = gain + t * (gradient * x_adv).sum() / len(x)
        return x_adv.detach(), gain


def _input_gradient(loss: Callable[[Tensor], Tensor], x_adv: Tensor) -> Tensor:
    x_adv = x_adv.detach().requires_grad_()
    return torch.autograd.grad(loss(x_adv).sum(), x_adv)[0]


def _scaled(gradient: Tensor, threat: ThreatModel) -> Tensor:
    """The gradient over its root mean square in each image. Raw gradients are too small to learn from."""
    relative = gradient / per_image(gradient.flatten(1).abs().amax(1).clamp_min(1e-30), gradient)
    relative = relative / per_image(relative.flatten(1).square().mean(1).sqrt().clamp_min(1e-12), gradient)
    return relative.sign() * relative.abs() ** _LINF_COMPRESSION if threat.norm == "linf" else relative
