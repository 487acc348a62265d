"""One square, anywhere. A place is the number of the square's first pixel, counted row by row."""

import math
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
_MOMENTUM, _FOCUS = 0.5, 3
_PAINTED, _SLID = 0.36, 6  # So many places are taken for each step of a climb.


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
        """Paints promising places, slides the best patch over the image, and polishes it."""
        x, eps, best = climb.x, climb.threat.eps, BestIterate(climb.x)
        count = math.ceil(_PAINTED * climb.steps)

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

        def drawn(focus: float, number: int) -> Tensor:
            """Draws places, with odds that are the power `focus` of what a linear model gains there."""
            luck = -(-climb.generator.uniform(gains.shape[1]).log()).log()
            # The squares that had to move inward repeat others.
            ranks = (focus * gains.log() + luck).masked_fill(~_fits(x, eps), -torch.inf)
            return ranks.topk(
                min(number, math.prod(max(1, size - int(eps) + 1) for size in x.shape[2:]))
            ).indices

        gradient = direction(climb.loss, climb.start)
        gains = _sums(gain(gradient, corner(gradient, x) - x), eps).clamp_min(TINY)
        for place in drawn(_FOCUS, count).T:
            paint(corner(gradient, x), place, _NEW_PLACE_RATES)
        # What was painted in one place mostly works in others too, and trying it there needs no gradient.
        found, here, places = best.points, _place(best.points, x, eps), drawn(1, _SLID * climb.steps)
        with torch.no_grad():
            slid = (torch.where(_square(one, x, eps), _moved(found, here, one), x) for one in places.T)
            values = torch.stack([climb.loss(point) for point in slid], 1)
        for place in places.gather(1, values.topk(min(count, places.shape[1])).indices).T:
            paint(_moved(found, here, place), place, _NEW_PLACE_RATES)
        for draw in climb.generator.uniform(count, 2).unbind(1):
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


def _moved(image: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """Moves each image, so that what was at the place `start` is at `end`."""
    pixels = image.shape[2:].numel()
    sources = (torch.arange(pixels, device=image.device) + (start - end)[:, None]) % pixels
    return image.flatten(2).gather(2, sources[:, None].expand(-1, image.shape[1], -1)).view_as(image)


def _place(x_adv: Tensor, x: Tensor, eps: Eps) -> Tensor:
    return _sums(changed(x_adv - x).float(), eps).argmax(1)


def _shifted(place: Tensor, down: Tensor | int, across: Tensor | int, like: Tensor) -> Tensor:
    height, width = like.shape[2:]
    return (place // width + down).clamp(0, height - 1) * width + (place % width + across).clamp(0, width - 1)
