"""Training against interval bounds, so that the network can be proved robust."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.bounds.rule import Box
from robustbench_nas.bounds.tracing import trace_for_training
from robustbench_nas.core.threat import NORMS, ThreatModel
from robustbench_nas.core.values import Count, Fraction
from robustbench_nas.defenses.adversarial import pgd_examples
from robustbench_nas.defenses.protocol import attacked_in

_FIRST_WIDTH, _GROWTH = 0.15, 15
"""The mean radius in the loss is at most this fraction of the mean margin. It grows so much in a training."""


def margins_of(model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel) -> Box:
    """An interval around each logit less the true class's."""
    if threat.kind.order == torch.inf:
        image = Box.between((x - threat.eps).clamp(0, 1), (x + threat.eps).clamp(0, 1))
    else:  # An L1 ball lies inside the L2 ball of its radius.
        image = Box(x, torch.zeros_like(x) + threat.eps, threat.eps)
    return trace_for_training(model, x).margins(image, y)


class IBP(nn.Module):
    """The loss of the worst logits that intervals allow (Gowal et al. 2018).

    `gce` is the exponent of the generalised cross-entropy (Zhang and Sabuncu 2018), which spends less on
    images that cannot be proved. `l1` weighs the sum of the absolute weights, which widen the intervals.
    """

    threats = NORMS
    sizes: Tensor
    """The last step's mean margin and mean radius. This step's would tie an image's loss to its batch."""

    def __init__(self, *, gce: Fraction = 0.0, l1: Fraction = 0.0) -> None:
        super().__init__()
        self.gce, self.l1, self._done = gce, l1, 1.0
        self.register_buffer("sizes", torch.zeros(2))

    def set_progress(self, done: float) -> None:
        self._done = done

    def forward(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        middle, radius, _ = margins_of(model, x, y, threat)
        # A new network's intervals are vast. Taken whole, they would silence it before it has learned.
        fraction = (
            _FIRST_WIDTH * _GROWTH**self._done * self.sizes[0] / self.sizes[1].clamp_min(1e-12)
        ).clamp_max(1)
        self.sizes.copy_(torch.stack([middle.abs().mean(), radius.mean()]).detach())
        losses = cross_entropy(middle + fraction * radius, y, reduction="none")
        loss = (-(-self.gce * losses).expm1() / self.gce if self.gce else losses).mean()
        if self.l1:
            loss = loss + self.l1 * sum(each.abs().sum() for each in model.parameters() if each.dim() > 1)
        return loss


class MTLIBP(IBP):
    """A mix of the interval loss, weighted by `alpha`, and the adversarial one (De Palma et al. 2024)."""

    def __init__(self, *, alpha: Fraction = 0.5, steps: Count = 1) -> None:
        super().__init__()
        self.alpha, self.steps = alpha, steps

    def forward(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        # Only the intervals move batch norm's statistics, since a proof rests on those.
        with attacked_in("batch", model):
            attacked = cross_entropy(model(pgd_examples(model, x, y, threat, generator, steps=self.steps)), y)
        return (1 - self.alpha) * attacked + self.alpha * super().forward(model, x, y, threat, generator)
