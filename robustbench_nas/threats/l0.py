"""A few pixels, anywhere."""

import torch
from torch import Tensor
from torch.nn import functional

from robustbench_nas.attacks.best_iterate import BestIterate
from robustbench_nas.attacks.cascade.climbing import Climb
from robustbench_nas.core.per_image import per_image
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.threats.base import TINY, Eps, largest
from robustbench_nas.threats.sparse import Sparse, changed, corner, direction, gain

_NEWEST_WEIGHT, _COLOUR_RATE = 0.1, 0.25
_NARROWING = 0.7  # Twice as many pixels as are allowed become eps within this fraction of the steps.
_SWAPS = 12  # So many are tried for each gradient.
_FOCUS = 3  # A pixel is drawn with odds that are this power of what a linear model would gain there.
_LEAST_ODDS, _NEIGHBOURS_WEIGHT, _GUIDED_COLOURS = 1e-3, 0.25, 0.6


class L0(Sparse):
    """Any eps pixels take any colour, in all their channels."""

    def size(self, delta: Tensor) -> Tensor:
        return changed(delta).flatten(1).sum(1).to(delta.dtype)

    def best_pixels(self, gains: Tensor, eps: Eps) -> Tensor:
        order = gains.flatten(1).argsort(dim=1, descending=True, stable=True)
        is_taken = (torch.arange(1, order.shape[1] + 1, device=order.device) <= eps).expand_as(order)
        return torch.zeros_like(is_taken).scatter(1, order, is_taken).view_as(gains)

    def search(self, climb: Climb) -> Tensor:
        """Follows gradients, and then swaps single pixels. A gradient says little of so large a change."""
        (point, mean), x = self._narrow(climb), climb.x
        best = BestIterate(point)
        with torch.no_grad():
            best.offer(point, climb.loss(point))
        for _ in range(climb.steps - 3):
            mean = mean.lerp(direction(climb.free_loss, best.points), 0.5)
            guided = corner(mean, x)
            cumulative = _odds(gain(mean, guided - x), changed(best.points - x)).flatten(1).cumsum(1)
            for draw in climb.generator.uniform(_SWAPS, 3 + x.shape[1]).unbind(1):
                place = (cumulative < draw[:, :1]).sum(1, keepdim=True)
                is_guided = per_image(draw[:, 2] < _GUIDED_COLOURS, x)
                colours = torch.where(is_guided, guided, draw[:, 3:, None, None].round())
                tried = _swapped(x, best.points, place, colours, draw[:, 1], climb.threat.eps)
                with torch.no_grad():
                    best.offer(tried, climb.loss(tried))
        return best.points

    def _narrow(self, climb: Climb) -> tuple[Tensor, Tensor]:
        """Keeps the pixels that have gained most on average. It also returns the mean gradient."""
        x, eps, point = climb.x, climb.threat.eps, climb.start
        colours, mean, worth = x, torch.zeros_like(x), torch.zeros_like(x[:, :1])
        for index in range(climb.steps):
            gradient, weight = direction(climb.free_loss, point), max(_NEWEST_WEIGHT, 1 / (index + 1))
            mean, stepped = (
                mean.lerp(gradient, weight),
                (colours + _COLOUR_RATE * gradient.sign()).clamp(0, 1),
            )
            colours = torch.where(changed(point - x) & (index > 0), stepped, corner(mean, x))
            worth = worth.lerp(gain(gradient, colours - x), weight)
            count = eps * max(1, 2 - index / (_NARROWING * (climb.steps - 1)))
            point = torch.where(self.best_pixels(worth, count), colours, x)
        return point, mean

    def propose(self, x: Tensor, current: Tensor, threat: ThreatModel, side: int, draw: Tensor) -> Tensor:
        """Gives one pixel a random corner of the colour cube."""
        place = (draw[:, :1] * x.shape[2:].numel()).long()
        return _swapped(x, current, place, draw[:, 5:, None, None].round(), draw[:, 1], threat.eps)


def _odds(gains: Tensor, is_held: Tensor) -> Tensor:
    """Favours the pixels that promise much, and the neighbours of those that have changed."""

    def normalised(odds: Tensor) -> Tensor:
        return odds / odds.sum((1, 2, 3), keepdim=True).clamp_min(TINY)

    promise = (gains / per_image(largest(gains).clamp_min(TINY), gains)) ** _FOCUS + _LEAST_ODDS
    neighbours = functional.max_pool2d(is_held.to(gains.dtype), 3, 1, 1)
    return normalised(normalised(promise) + _NEIGHBOURS_WEIGHT * normalised(neighbours))


def _swapped(x: Tensor, current: Tensor, place: Tensor, colours: Tensor, draw: Tensor, eps: float) -> Tensor:
    """Gives the pixel at `place` its colour. If that makes one too many, `draw` picks another to restore."""
    is_new = (torch.arange(x.shape[2:].numel(), device=x.device) == place).view(-1, 1, *x.shape[2:])
    is_new &= eps > 0
    others = changed(current - x) & ~is_new
    ranks = others.flatten(1).cumsum(1)
    goes = (ranks == (draw[:, None] * eps).long() + 1) & (ranks[:, -1:] >= eps)
    return torch.where(is_new, colours, torch.where(others & ~goes.view_as(others), current, x))
