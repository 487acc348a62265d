"""One square, anywhere. A place is the number of the square's first pixel, counted row by row."""

from collections.abc import Iterable

import torch
from torch import Tensor

from robustbench_nas.attacks.ascent import loss_and_gradient
from robustbench_nas.attacks.best_iterate import BestIterate
from robustbench_nas.attacks.cascade.climbing import Climb
from robustbench_nas.core.per_image import per_image
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.threats.base import TINY, Eps
from robustbench_nas.threats.sparse import Sparse, changed, corner, direction, gain

_NEW_PLACE_RATES, _NEXT_PLACE_RATES, _POLISHING_RATE = (0.6, 0.4, 0.3), (0.3, 0.2), 0.3
_MOMENTUM = 0.5
_FOCUS = 3  # A place is drawn with odds that are this power of what a linear model would gain there.
_TRIED = 1000  # This puts a place behind all others.


class Patch(Sparse):
    """One square of eps by eps pixels takes any colours, at any place."""

    def size(self, delta: Tensor) -> Tensor:
        """It is the side of the smallest square that covers the change."""
        mask = changed(delta)[:, 0]
        lines = (mask.any(2), mask.any(1))
        sides = [((line.cumsum(1) > 0) & (line.flip(1).cumsum(1).flip(1) > 0)).sum(1) for line in lines]
        return torch.maximum(*sides).to(delta.dtype)

    def best_pixels(self, gains: Tensor, eps: Eps) -> Tensor:
        return _square(_sums(gains, eps).argmax(1), gains, eps)

    def search(self, climb: Climb) -> Tensor:
        """Paints promising places briefly, then the neighbours of the best, and then that one at length."""
        x, eps, best = climb.x, climb.threat.eps, BestIterate(climb.x)

        def paint(colours: Tensor, place: Tensor, rates: Iterable[float]) -> None:
            mask, velocity = _square(place, x, eps), torch.zeros_like(x)
            point = torch.where(mask, colours, x)
            for rate in rates:
                value, gradient = loss_and_gradient(climb.loss, point)
                best.offer(point, value)
                velocity = _MOMENTUM * velocity + gradient.nan_to_num()
                point = torch.where(mask, (point + rate * velocity.sign()).clamp(0, 1), x)
            with torch.no_grad():
                best.offer(point, climb.loss(point))

        gradient = direction(climb.loss, climb.start)
        colours = corner(gradient, x)
        gains = _sums(gain(gradient, colours - x), eps).clamp_min(TINY)
        luck = -(-climb.generator.uniform(gains.shape[1]).log()).log()
        # The squares that had to move inward repeat others.
        ranks = (_FOCUS * gains.log() + luck).masked_fill(~_fits(x, eps), -torch.inf)
        for _ in range(climb.steps):
            paint(colours, place := ranks.argmax(1), _NEW_PLACE_RATES)
            ranks = ranks - _TRIED * _square(_shifted(place, -1, -1, x), x, 3).flatten(1)
        for draw in climb.generator.uniform(2 * climb.steps // 3, 2).unbind(1):
            down, across = ((3 * draw).long() - 1).unbind(1)
            paint(best.points, _shifted(_place(best.points, x, eps), down, across, x), _NEXT_PLACE_RATES)
        fading = (_POLISHING_RATE * (1 - index / climb.steps) for index in range(climb.steps))
        paint(best.points, _place(best.points, x, eps), fading)
        return best.points

    def propose(self, x: Tensor, current: Tensor, threat: ThreatModel, side: int, draw: Tensor) -> Tensor:
        """Paints a part of the patch in one colour, or now and then the whole of it in another place."""
        eps, colour = threat.eps, draw[:, 5:, None, None].round()
        here, elsewhere = _place(current, x, eps), (draw[:, 2] * x.shape[2:].numel()).long()
        down, across = (draw[:, :2] * eps).long().unbind(1)
        part = _square(_shifted(here, down, across, x), x, 1 + eps // 3) & _square(here, x, eps)
        moved = torch.where(_square(elsewhere, x, eps), colour, x)
        return torch.where(per_image(draw[:, 4] < 0.25, x), moved, torch.where(part, colour, current))


def _spans(size: int, eps: Eps, like: Tensor) -> Tensor:
    """Says, for each first row or column, which ones the square covers. It moves inward to fit."""
    lines, side = torch.arange(size, device=like.device), eps // 1
    first = (lines - (lines + side - size).clamp_min(0))[:, None]
    return (lines >= first) & (lines < first + side)


def _fits(like: Tensor, eps: float) -> Tensor:
    rows, columns = (torch.arange(size, device=like.device) <= max(0, size - eps) for size in like.shape[2:])
    return (rows[:, None] & columns).flatten()


def _sums(gains: Tensor, eps: Eps) -> Tensor:
    """Returns the sum of the gains in the square at each place."""
    rows, columns = (_spans(size, eps, gains).to(gains.dtype) for size in gains.shape[2:])
    return (rows @ gains @ columns.T).flatten(1)


def _square(place: Tensor, like: Tensor, eps: Eps) -> Tensor:
    height, width = like.shape[2:]
    rows, columns = _spans(height, eps, like)[place // width], _spans(width, eps, like)[place % width]
    return rows[:, None, :, None] & columns[:, None, None, :]


def _place(x_adv: Tensor, x: Tensor, eps: Eps) -> Tensor:
    return _sums(changed(x_adv - x).float(), eps).argmax(1)


def _shifted(place: Tensor, down: Tensor | int, across: Tensor | int, like: Tensor) -> Tensor:
    height, width = like.shape[2:]
    return (place // width + down).clamp(0, height - 1) * width + (place % width + across).clamp(0, width - 1)
