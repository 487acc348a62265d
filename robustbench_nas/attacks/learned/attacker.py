"""What attacks with trained weights share: their steps, and the objective that trains them."""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from robustbench_nas.attacks.ascent import Loss, loss_and_gradient
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.per_image import per_image
from robustbench_nas.core.threat import ThreatModel

# Sign steps work best in L-infinity, so there the attacker sees the gradient's size only to this power.
_LINF_COMPRESSION = 0.1


class LearnedAttacker(nn.Module):
    """`forward(gradient, perturbation, state)` gives a step in [-1, 1] for each pixel, and the next state."""

    def first_state(self, x: Tensor, y: Tensor, generator: ImageGenerator) -> Any:
        return None

    def path(
        self,
        loss: Loss,
        x: Tensor,
        start: Tensor,
        state: Any,
        threat: ThreatModel,
        *,
        steps: int,
        step: float,
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each iterate xₜ, and a scalar whose gradient in our weights is that of its mean loss.

        ⟨gₜ, xₜ⟩ with gₜ held fixed has that gradient. The attack computes all but the last gₜ anyway, so
        learning costs one more pass through the classifier, not `steps` more.
        """
        x_adv, (_, gradient) = start, loss_and_gradient(loss, start)
        for _ in range(steps):
            move, state = self(_scaled(gradient, threat), (x_adv - x) / (threat.eps + 1e-30), state)
            x_adv = threat.project(
                x_adv + step * (move if threat.kind.order == math.inf else threat.steepest(move)), x
            )
            _, gradient = loss_and_gradient(loss, x_adv)
            yield x_adv, (gradient * x_adv).sum() / len(x)


def attacker_of(defense: object) -> LearnedAttacker | None:
    attacker = getattr(defense, "attacker", None)
    return attacker if isinstance(attacker, LearnedAttacker) else None


def _scaled(gradient: Tensor, threat: ThreatModel) -> Tensor:
    """The gradient over its root mean square in each image. Raw gradients are too small to learn from."""
    gradient = gradient.nan_to_num()
    relative = gradient / per_image(gradient.flatten(1).abs().amax(1).clamp_min(1e-30), gradient)
    relative = relative / per_image(relative.flatten(1).square().mean(1).sqrt().clamp_min(1e-12), gradient)
    return (
        relative.sign() * relative.abs() ** _LINF_COMPRESSION if threat.kind.order == math.inf else relative
    )
