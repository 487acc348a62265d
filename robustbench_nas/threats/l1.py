"""The L1 ball."""

import math

from torch import Tensor

from robustbench_nas.attacks.ascent import loss_and_gradient
from robustbench_nas.attacks.cascade.climbing import Climb, Gait
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.attacks.sparse import spread_step
from robustbench_nas.core.per_image import per_image, per_row
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.threats.base import TINY, Eps, inside, largest, signs, window
from robustbench_nas.threats.norm import Norm

_SPARSE_FRACTION = 0.01
_BISECTIONS = 22
_FAR = 1e3
_PUSH = 2.0


class L1(Norm):
    """The changes of all pixels add up to at most eps."""

    order, usual_change = 1, 0.005
    is_rugged, more_gaits = True, (Gait(spreads=True),)

    def size(self, delta: Tensor) -> Tensor:
        return delta.flatten(1).abs().sum(1)

    def steepest(self, gradient: Tensor) -> Tensor:
        """It spreads over the steepest 1% of pixels, since the steepest alone would stop at 0 or 1."""
        sizes = gradient.flatten(1).abs()
        least = sizes.topk(max(1, int(_SPARSE_FRACTION * sizes.shape[1]))).values[:, -1]
        sparse = gradient * (gradient.abs() >= per_image(least, gradient))
        return sparse / per_image(self.size(sparse).clamp_min(TINY), sparse)

    def moved(self, point: Tensor, gradient: Tensor, length: Eps) -> Tensor:
        """The steepest pixels go to 0 or 1, one after another, until `length` is spent."""
        scaled = gradient / per_image(largest(gradient).clamp_min(TINY), gradient)
        return self.project(point + _FAR * scaled, point.clamp(0, 1), length)

    def project(self, x_adv: Tensor, x: Tensor, eps: Eps) -> Tensor:
        """Every change shrinks by one amount, and stops at 0 or 1 (Croce and Hein 2021)."""
        delta, eps = x_adv - x, per_row(eps)
        wanted, room = delta.flatten(1).abs(), (x_adv.clamp(0, 1) - x).flatten(1).abs()
        low, gap = wanted.new_zeros(len(x), 1), wanted.detach().amax(1, keepdim=True)
        for _ in range(_BISECTIONS):
            gap = gap / 2
            spent = (wanted.detach() - (low + gap)).relu_().clamp_(max=room.detach()).sum(1, keepdim=True)
            low = low + gap * (spent > eps)
        # The amount lies just above `low`. A blend of the two results spends exactly eps.
        more, less = ((wanted - amount).relu().minimum(room) for amount in (low, low + 2 * gap))
        spare, extra = eps - less.sum(1, keepdim=True), (more - less).sum(1, keepdim=True)
        kept = less.lerp(more, (spare / extra.clamp_min(TINY)).detach().clamp(0, 1))
        moved = (x + delta.sign() * kept.view_as(x)).clamp(0, 1)
        # Over a large image, roundings away from it would add up to more than the slack.
        found, start = moved.detach(), x.detach()
        return moved + (found.nextafter(start) - found) * ((found - start).abs() > kept.view_as(x))

    def slack(self, eps: float) -> float:
        return 2e-5 * (1 + eps)

    def climb(self, climb: Climb) -> Tensor:
        x, point, threat = climb.x, climb.start, climb.threat
        for index in range(climb.steps):
            gradient = loss_and_gradient(climb.loss, point)[1]
            if index == 0:  # A linear model is solved by a step from the image itself.
                point = self.moved(x, gradient.nan_to_num(), threat.eps)
            elif climb.gait.spreads:
                point = threat.project(spread_step(point, gradient, climb.length(index) / threat.eps), x)
            else:
                point = threat.step(point, gradient, climb.length(index) / 2, x)
        return point

    def first_guess(self, x: Tensor, threat: ThreatModel, generator: ImageGenerator) -> Tensor:
        """Square starts from scattered pixels."""
        return self.moved(x, generator.normal(*x.shape[1:]), threat.eps)

    def propose(self, x: Tensor, current: Tensor, threat: ThreatModel, side: int, draw: Tensor) -> Tensor:
        """Clears one square, and pushes a smaller one toward 0 or 1. The projection pays the rest."""
        kept = (current - x) * ~inside(*window(x, side, draw[:, 2:4]))
        square = inside(*window(x, math.isqrt(side), draw[:, :2]))
        push = square * signs(draw[:, 5:, None, None]) * per_image(_PUSH * draw[:, 4], x)
        return threat.project(x + kept + push, x)
