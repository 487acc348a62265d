"""The L2 ball."""

import math

import torch
from torch import Tensor

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.per_image import per_image, per_row
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.threats.base import TINY, Eps, inside, largest, signs, window
from robustbench_nas.threats.norm import Norm

_TILES = 5


class L2(Norm):
    """The change has a Euclidean length of at most eps."""

    order, usual_change, walks_boundary = 2, 0.02, True

    def size(self, delta: Tensor) -> Tensor:
        return delta.flatten(1).norm(dim=1)

    def steepest(self, gradient: Tensor) -> Tensor:
        # The gradient is scaled up first, because the squares of a saturated model's gradients underflow.
        scaled = gradient / per_image(largest(gradient).clamp_min(TINY), gradient)
        return scaled / per_image(self.size(scaled).clamp_min(TINY), scaled)

    def project(self, x_adv: Tensor, x: Tensor, eps: Eps) -> Tensor:
        delta, eps = x_adv - x, per_row(eps)
        wanted, room = delta.flatten(1).square(), (x_adv.clamp(0, 1) - x).flatten(1).square()
        # Pixels that stop at 0 or 1 leave budget to the others. Newton's method finds the squared
        # shrink factor from below, so each round stays inside the ball.
        factor = (eps**2 / wanted.sum(1, keepdim=True).clamp_min(1e-12)).clamp(max=1)
        for _ in range(4):
            stopped = factor * wanted >= room
            spare = (eps**2 - (room * stopped).sum(1, keepdim=True)).clamp_min(0)
            moving = (wanted * ~stopped).sum(1, keepdim=True).clamp_min(1e-12)
            factor = (spare / moving).clamp(min=factor).clamp(max=1)
        return (x + delta * per_image(factor.clamp_min(TINY).sqrt(), x)).clamp(0, 1)

    def slack(self, eps: float) -> float:
        return 1e-5 * (1 + eps)

    def first_guess(self, x: Tensor, threat: ThreatModel, generator: ImageGenerator) -> Tensor:
        """Square starts from tiles of random sign."""
        _, channels, height, width = x.shape
        down, across = (
            (torch.arange(size, device=x.device) + 0.5) * _TILES / size for size in (height, width)
        )
        tiles = signs(generator.uniform(channels, _TILES, _TILES))[:, :, down.long()][:, :, :, across.long()]
        return _onto_sphere(tiles * _dipole(down.frac()[:, None], across.frac()), x, threat)

    def propose(self, x: Tensor, current: Tensor, threat: ThreatModel, side: int, draw: Tensor) -> Tensor:
        """Clear one square, and spend its budget and any that is unused on another."""
        delta, side = current - x, min(max(side, 3), *x.shape[2:])
        down, across = window(x, side, draw[:, :2])
        square = inside(down, across)
        either = square | inside(*window(x, side, draw[:, 2:4]))
        pattern = torch.where(per_image(draw[:, 4] < 0.5, x), _dipole(down, across), _dipole(across, down))
        shape = _unit(_unit(pattern * square) * signs(draw[:, 5:, None, None]) + _unit(delta * square))
        unused = (threat.eps**2 - per_image(threat.size(delta).square(), x)).clamp_min(0) / x.shape[1]
        budget = (unused + (delta * either).square().sum((2, 3), keepdim=True)).sqrt()
        return _onto_sphere(delta * ~either + shape * budget, x, threat)


def _dipole(down: Tensor, across: Tensor) -> Tensor:
    """A peak above a trough, on the unit square."""
    return (2 * math.pi * down).sin() ** 3 * (math.pi * across).sin() ** 3


def _unit(delta: Tensor) -> Tensor:
    return delta / delta.square().sum((2, 3), keepdim=True).sqrt().clamp_min(1e-12)


def _onto_sphere(delta: Tensor, x: Tensor, threat: ThreatModel) -> Tensor:
    return (x + threat.eps * threat.steepest(delta)).clamp(0, 1)
