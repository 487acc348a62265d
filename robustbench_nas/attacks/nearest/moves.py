"""The nearest misclassified point that is known for each image of a pool, and the moves that improve it."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor

from robustbench_nas.attacks import square
from robustbench_nas.attacks.ascent import loss_and_gradient, stepped
from robustbench_nas.attacks.best_iterate import BestIterate, harm, keep_highest
from robustbench_nas.attacks.losses import rivals, targeted_margin
from robustbench_nas.attacks.protocol import Pool
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.attacks.sparse import spread_step
from robustbench_nas.core.per_image import per_image
from robustbench_nas.core.threat import ThreatModel

_WIDEST_RESIZE, _NARROWEST_RESIZE = 0.3, 0.01
_FIRST_RESIZE = 20.0
_OVERSHOOT = 1.001
_ESTIMATED_RANGE = (0.9, 3.0)
_SETTLING = (0.97, 1.13, 7)  # The two multiples, and the rounds of bisection.
_TIGHTENING = (0.995, 1.0, 5)
_BORROWING_ROUNDS = 12
_BLOCK, _LEAST_CUT, _MOST_CUT = 14, 0.002, 0.2
_TINY = 1e-12

Start = Literal["clean", "random", "nearest"]


def _balls(threat: ThreatModel, radii: Tensor) -> ThreatModel:
    """Returns a threat model in which each image has a budget of its own."""
    return threat.with_eps(radii.view(-1, 1, 1, 1))


class PoolDistances:
    """A pair is an image and a wrong class, numbered `row * wrong classes + rank of the class`."""

    def __init__(self, pool: Pool, most_classes: int) -> None:
        self.pool, self.threat = pool, pool.threat
        with torch.no_grad():
            logits = torch.cat([pool.model(x) for x in pool.x.split(pool.batch_size)])
        self.targets = rivals(logits, pool.y)[:, :most_classes]
        self.points = pool.x.clone()
        self.distances = pool.x.new_full((len(pool.x),), torch.inf)
        self.estimates = pool.x.new_full(self.targets.shape, torch.inf)
        """How far away each pair's class seems to be."""
        self._farthest = pool.threat.size(pool.x.maximum(1 - pool.x))
        self._moves = 0

    def closest_pairs(self, rows: Tensor, count: int, within: float) -> Tensor:
        """Up to `count` pairs of each image: its closest, and those that seem under `within` times as far."""
        estimates, ranks = self.estimates[rows].topk(min(count, self.targets.shape[1]), largest=False)
        return (rows[:, None] * self.targets.shape[1] + ranks)[estimates <= within * estimates[:, :1]]

    def descend(self, pairs: Tensor, steps: int, *, start: Start, rate: float, spread: bool = False) -> None:
        """Gradient steps toward each pair's class, in a ball whose radius follows Newton's method.

        `rate` is the first step's length over the radius. `spread` picks the kind of step in L1.
        """
        pool, seed, classes = self.pool, self._next_generator().seed, self.targets.shape[1]
        for part in self._batches(pairs):
            rows = part // classes
            x, radii = pool.x[rows], self.estimates.min(1).values.minimum(self.distances)[rows]
            radii = torch.where(radii.isfinite(), radii, pool.threat.eps).minimum(self._farthest[rows])
            point = self.points[rows] if start == "nearest" else x
            if start == "random":
                ids = pool.generator.image_ids[rows] * classes + part % classes
                point = _balls(self.threat, radii).sample(x, ImageGenerator(seed, ids))
            self._descend(
                part,
                point,
                radii,
                steps,
                rate,
                spread and self.threat.kind.order == 1,
                start == "clean",
            )

    def _descend(
        self,
        pairs: Tensor,
        point: Tensor,
        radii: Tensor,
        steps: int,
        rate: float,
        spread: bool,
        is_survey: bool,
    ) -> None:
        pool, rows = self.pool, pairs // self.targets.shape[1]
        x, y, target = pool.x[rows], pool.y[rows], self.targets.flatten()[pairs]
        nearest = BestIterate(x)

        def lead(x_adv: Tensor) -> Tensor:
            logits = pool.model(x_adv)
            self._offer(nearest, x_adv.detach(), x, harm(logits.detach(), y) > 0)
            return targeted_margin(logits, y, target)

        for index in range(steps):
            is_first, fading = is_survey and not index, (1 + math.cos(math.pi * index / steps)) / 2
            value, gradient = (found.nan_to_num(0, 0, 0) for found in loss_and_gradient(lead, point))
            balls = _balls(self.threat, radii)
            if spread and not is_first:
                ahead = balls.project(spread_step(point, gradient, rate * fading), x)
            else:
                ahead = balls.project(stepped(point, gradient, rate * fading * balls.eps, balls), x)
            # On the ray through `ahead`, a linear model would change its answer at this multiple.
            slope = _dot(gradient, ahead - x).clamp_min(_TINY)
            factor = _OVERSHOOT * (1 - (value + _dot(gradient, ahead - point)) / slope)
            limit = _FIRST_RESIZE if is_first else 1 + _NARROWEST_RESIZE + _WIDEST_RESIZE * fading
            factor = factor.clamp(1 / limit, limit).minimum(self._farthest[rows] / radii)
            point, radii = _scaled(ahead, x, factor), radii * factor
        with torch.no_grad():
            estimates = radii * (1 - lead(point).nan_to_num(0, 0, 0) / slope).clamp(*_ESTIMATED_RANGE)
        self.estimates.view(-1)[pairs] = self.estimates.flatten()[pairs].minimum(estimates)
        if not is_survey:
            self._bisect(nearest, x, y, point, *_SETTLING)
        self._record(rows, nearest)

    def borrow(self, rows: Tensor) -> None:
        """Go toward an image of another class, which needs no gradient."""
        pool = self.pool
        for part in self._batches(rows):
            x, y = pool.x[part], pool.y[part]
            others, nearest = pool.x[(y[:, None] != pool.y).float().argmax(1)], BestIterate(x)
            # If the pool has one class alone, the farthest corner may serve.
            others = torch.where(per_image((y[:, None] == pool.y).all(1), x), (x < 0.5).float(), others)
            self._bisect(nearest, x, y, others, 0.0, 1.0, _BORROWING_ROUNDS)
            self._record(part, nearest)

    def tighten(self, rows: Tensor) -> None:
        """Bring each nearest point up to the boundary, along its ray."""
        for part in self._batches(rows):
            x, nearest = self.pool.x[part], BestIterate(self.pool.x[part])
            self._bisect(nearest, x, self.pool.y[part], self.points[part], *_TIGHTENING)
            self._record(part, nearest)

    def refine(self, rows: Tensor, areas: Sequence[float]) -> None:
        """Square's search, in a ball just inside the nearest point. The ball shrinks after each success."""
        pool, generator = self.pool, self._next_generator()
        for part in self._batches(rows):
            x, y, point, radii = pool.x[part], pool.y[part], self.points[part], self.distances[part]
            nearest, cuts = BestIterate(x), torch.full_like(radii, _LEAST_CUT)
            radii = radii * (1 - cuts)
            for first in range(0, len(areas), _BLOCK):
                balls, own = _balls(self.threat, radii), generator.fork(first, rows=part)
                block = areas[first : first + _BLOCK]
                found = square.search(pool.model, x, y, balls.project(point, x), balls, own, block)
                point, fooled = found.points, found.scores > 0
                self._offer(nearest, point, x, fooled)
                cuts = torch.where(fooled, 2 * cuts, cuts / 2).clamp(_LEAST_CUT, _MOST_CUT)
                radii = radii * (1 - cuts * fooled)
            self._record(part, nearest)

    @torch.no_grad()
    def _bisect(
        self, nearest: BestIterate, x: Tensor, y: Tensor, point: Tensor, low: float, high: float, rounds: int
    ) -> None:
        """Look for the boundary between these multiples of the way from `x` to `point`."""
        factor, move = x.new_full((len(x),), (low + high) / 2), (high - low) / 4
        for index in range(rounds):
            tried = _scaled(point, x, factor)
            fooled = harm(self.pool.model(tried), y) > 0
            self._offer(nearest, tried, x, fooled)
            factor = factor + torch.where(fooled, -move, move) / 2**index

    def _offer(self, nearest: BestIterate, points: Tensor, x: Tensor, fooled: Tensor) -> None:
        nearest.offer(points, torch.where(fooled, -self.pool.threat.size(points - x), -torch.inf))

    def _record(self, rows: Tensor, nearest: BestIterate) -> None:
        self.distances = -keep_highest(-self.distances, self.points, rows, nearest.scores, nearest.points)

    def _batches(self, items: Tensor) -> Iterator[Tensor]:
        if len(items):
            yield from items.tensor_split(math.ceil(len(items) / self.pool.batch_size))

    def _next_generator(self) -> ImageGenerator:
        self._moves += 1
        return self.pool.generator.fork("move", self._moves)


def _scaled(point: Tensor, x: Tensor, factor: Tensor) -> Tensor:
    return (x + per_image(factor, x) * (point - x)).clamp(0, 1)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).flatten(1).sum(1)
