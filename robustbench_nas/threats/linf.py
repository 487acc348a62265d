"""The L-infinity ball."""

import math

import torch
from torch import Tensor

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.per_image import per_image
from robustbench_nas.core.threat import PIXEL_TOLERANCE, ThreatModel
from robustbench_nas.threats.base import Eps, inside, signs, window
from robustbench_nas.threats.norm import Norm

_LARGE_EPS = 0.05


class Linf(Norm):
    """No pixel changes by more than eps."""

    order, usual_change = math.inf, 0.03

    def check(self, eps: float) -> None:
        if eps > 1:
            raise InputError(
                f"eps {eps:g} is more than the whole pixel range, [0, 1]. Did you mean {eps:g}/255?"
            )

    def project(self, x_adv: Tensor, x: Tensor, eps: Eps) -> Tensor:
        return x_adv.clamp(x - eps, x + eps).clamp(0, 1)

    def unclipped(self, x: Tensor, eps: Eps, generator: ImageGenerator) -> Tensor:
        """It is uniform in the ball."""
        return x + eps * (2 * generator.uniform(*x.shape[1:]) - 1)

    def slack(self, eps: float) -> float:
        return PIXEL_TOLERANCE

    def is_large(self, eps: float) -> bool:
        return eps >= _LARGE_EPS

    def first_guess(self, x: Tensor, threat: ThreatModel, generator: ImageGenerator) -> Tensor:
        """Square starts from vertical stripes."""
        return threat.project(x + threat.eps * signs(generator.uniform(x.shape[1], 1, x.shape[3])), x)

    def propose(self, x: Tensor, current: Tensor, threat: ThreatModel, side: int, draw: Tensor) -> Tensor:
        """Move a square to the ball's edge, each channel up or down."""
        square = inside(*window(x, side, draw[:, :2]))
        shift = threat.eps * signs(draw[:, 5:, None, None])
        # A square that is already there goes the other way, so that no pass is wasted.
        change = ((x + shift).clamp(0, 1) - current).abs() * square
        shift = torch.where(per_image(change.flatten(1).amax(1) > 0, x), shift, -shift)
        return torch.where(square, (x + shift).clamp(0, 1), current)
