"""How close each image of a pool is to being misclassified, and the moves that bring it closer."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from robustbench_nas.attacks import square
from robustbench_nas.attacks.ascent import loss_and_gradient
from robustbench_nas.attacks.best_iterate import BestIterate, harm, is_random, keep_highest
from robustbench_nas.attacks.cascade.averaging import Averaging, Stepping
from robustbench_nas.attacks.cascade.boundary import walk_boundary
from robustbench_nas.attacks.cascade.climbing import BOLD, Climb, Gait
from robustbench_nas.attacks.cascade.sizing import sizing_for
from robustbench_nas.attacks.gradient_faults import gradient_faults
from robustbench_nas.attacks.losses import margin, rivals, targeted_margin
from robustbench_nas.attacks.protocol import Pool
from robustbench_nas.attacks.randomness import ImageGenerator

_NOISE_DEVIATIONS = 2

_Path = Callable[[Climb], Tensor]


class PoolMargins:
    """A pair is an image and a wrong class, numbered `row * wrong classes + rank of the class`.

    Scores are logit margins, less the model's noise: an image is broken once its score is positive.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool, self._model = pool, pool.model
        self._clean_logits = logits = self._logits(pool.x)
        # A random model is fooled only by a margin that chance cannot explain.
        self._noise = self._measured_noise() if is_random(pool.model) else 0.0
        self.targets = rivals(logits, pool.y)
        self.points = pool.x.clone()
        self.scores = self.clean_scores = harm(logits, pool.y) - self._noise
        self._averaging = Averaging(pool)
        self.pair_scores = logits.new_full((self.targets.numel(),), -torch.inf)
        self.sizing = sizing_for(pool.model, pool.x)
        self._moves = 0

    @contextmanager
    def drafting(self) -> Iterator[None]:
        """Follows the pool's draft meanwhile, if it has one, and then scores each point on the model."""
        if self.pool.draft is None:
            yield
            return
        self._model = self.pool.draft
        self._noise = self._measured_noise()
        yield
        self.pair_scores += self._noise
        self._model, self._noise = self.pool.model, 0.0
        self.scores = harm(self._logits(self.points), self.pool.y)

    def _measured_noise(self) -> float:
        y = self.pool.y
        change = margin(self._clean_logits, y) - margin(self._logits(self.pool.x), y)
        return _NOISE_DEVIATIONS * float(change.nan_to_num(0, 0, 0).square().mean().sqrt())

    @property
    def unbroken(self) -> Tensor:
        return self.scores <= 0

    def closest_images(self) -> Tensor:
        """The rows of unbroken images, closest first."""
        order = self.scores.argsort(descending=True, stable=True)
        return order[self.unbroken[order]]

    def closest_pairs(self) -> Tensor:
        """The pairs of unbroken images, closest first."""
        order = self.pair_scores.argsort(descending=True, stable=True)
        return order[self.unbroken[self.rows_of(order)]]

    def rows_of(self, pairs: Tensor) -> Tensor:
        return pairs // self.targets.shape[1]

    def pairs_at(self, ranks: range) -> Tensor:
        """The unbroken images' pairs with the classes of these ranks."""
        numbers = torch.arange(self.targets.numel(), device=self.targets.device).view_as(self.targets)
        return numbers[self.unbroken, ranks.start : ranks.stop].flatten()

    def best_pairs(self, rows: Tensor, count: int) -> Tensor:
        """For each of `rows`, its closest pairs."""
        classes = self.targets.shape[1]
        ranks = self.pair_scores.view(-1, classes)[rows].topk(min(count, classes)).indices
        return rows[:, None] * classes + ranks

    def without_gradient(self) -> Tensor:
        """The rows of unbroken images whose gradient is zero or not finite."""
        pool, generator, rows = self.pool, self._next_generator(), self.closest_images()
        faults = [
            gradient_faults(pool.model, pool.x[part], pool.y[part], pool.threat, generator.fork(rows=part))
            for part in self._batches(rows)
        ]
        return rows[torch.cat([zero | nan for zero, nan in faults])] if faults else rows

    def predicted_scores(self, pairs: Tensor) -> Tensor:
        """Returns the score that each pair would reach if the model were linear. It takes one gradient."""
        return torch.cat([self.scores[:0], *map(self._predicted, self._batches(pairs))])

    def _predicted(self, pairs: Tensor) -> Tensor:
        rows, target, threat = self.rows_of(pairs), self.targets.flatten()[pairs], self.pool.threat
        x, y, point = self.pool.x[rows], self.pool.y[rows], self.points[rows]
        lead, gradient = loss_and_gradient(lambda at: targeted_margin(self._model(at), y, target), point)
        best = threat.step(x, gradient, threat.eps, x)
        return (lead + (gradient * (best - point)).flatten(1).sum(1)).nan_to_num(nan=-torch.inf)

    def climb(self, pairs: Tensor, steps: int, gait: Gait = BOLD, is_rough: bool = False) -> None:
        """Takes gradient steps toward each pair's class, from a new random start.

        A rough climb averages fewer passes of a random model.
        """
        self._follow(pairs, self.pool.threat.kind.climb, steps, gait, is_rough)

    def approach(self, pairs: Tensor, steps: int, gait: Gait) -> None:
        """A walk along each pair's decision boundary, which counts only where it ends."""
        self._follow(pairs, walk_boundary, steps, gait)

    def _follow(self, pairs: Tensor, path: _Path, steps: int, gait: Gait, is_rough: bool = False) -> None:
        seed, classes = self._next_generator().seed, self.targets.shape[1]
        for chosen, stepping in self._averaging.groups(self.rows_of(pairs), is_rough):
            for part in self._batches(pairs[chosen]):
                ids = self.pool.generator.image_ids[self.rows_of(part)] * classes + part % classes
                self._follow_batch(part, path, steps, gait, ImageGenerator(seed, ids), stepping)

    def _follow_batch(
        self,
        pairs: Tensor,
        path: _Path,
        steps: int,
        gait: Gait,
        generator: ImageGenerator,
        stepping: Stepping,
    ) -> None:
        rows, model = self.rows_of(pairs), self._model
        x, y, target = self.pool.x[rows], self.pool.y[rows], self.targets.flatten()[pairs]
        best, leads = BestIterate(x), []

        def noted_lead(logits: Tensor, y: Tensor) -> Tensor:
            lead = targeted_margin(logits, y, target)
            leads.append(lead.detach().nan_to_num(nan=-torch.inf) - self._noise)
            return lead

        def lead(x_adv: Tensor) -> Tensor:
            return targeted_margin(model(x_adv), y, target)

        watched, threat = best.watch(model, y, noted_lead), self.pool.threat
        start = threat.sample(x, generator)
        with stepping():
            last = path(Climb(watched, lead, x, start, threat, generator, steps, gait))
        if is_random(model):
            leads.clear()  # The highest of many noisy values is mostly luck.
        with torch.no_grad():
            watched(last)
        self.pair_scores[pairs] = torch.stack([self.pair_scores[pairs], *leads]).amax(0)
        self._record(rows, best)

    def refine(self, rows: Tensor, areas: Sequence[float]) -> None:
        """Square's search, from the worst point known for each image."""
        pool, generator = self.pool, self._next_generator()
        proposals = self.sizing.proposals(len(rows))
        for part in self._batches(rows):
            x, y, start, own = pool.x[part], pool.y[part], self.points[part], generator.fork(rows=part)
            found = square.search(self._logits, x, y, start, pool.threat, own, areas[::proposals], proposals)
            self._record(part, found)

    def search_afresh(self, rows: Tensor, queries: int) -> None:
        """The whole Square attack, which owes nothing to gradients."""
        pool, generator = self.pool, self._next_generator()
        for part in self._batches(rows):
            x, y = pool.x[part], pool.y[part]
            found = BestIterate(x)
            x_adv = square.Square(queries=queries)(pool.model, x, y, pool.threat, generator.fork(rows=part))
            with torch.no_grad():
                found.offer(x_adv, harm(pool.model(x_adv), y))
            self._record(part, found)

    def _record(self, rows: Tensor, found: BestIterate) -> None:
        self.scores = keep_highest(self.scores, self.points, rows, found.scores - self._noise, found.points)

    @torch.no_grad()
    def _logits(self, x: Tensor) -> Tensor:
        return torch.cat([self._model(part) for part in x.split(self.pool.batch_size)])

    def _batches(self, items: Tensor) -> Iterator[Tensor]:
        if len(items):
            yield from items.tensor_split(math.ceil(len(items) / self.pool.batch_size))

    def _next_generator(self) -> ImageGenerator:
        self._moves += 1
        return self.pool.generator.fork("move", self._moves)
