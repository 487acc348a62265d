"""Square (Andriushchenko et al. 2020): random search that changes one square at a time, with no gradients."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.best_iterate import BestIterate, harm
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.results import AttackFamily
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import Count

_FIRST_AREA = 0.8
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # the queries after which squares shrink
_BLOCK = 100  # queries between looks at which images are left
_SMALL_AREAS = (0.045, 0.012, 0.02, 0.005, 0.03, 0.012, 0.005)


@dataclass(frozen=True, kw_only=True)
class Square:
    """Random search with `queries` passes per image."""

    family: ClassVar[AttackFamily] = "gradient-free"
    queries: Count = 5000

    @property
    def passes(self) -> float:
        return 0.4 * self.queries

    def __call__(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        x_adv, rows = threat.kind.first_guess(x, threat, generator), torch.arange(len(x), device=x.device)
        for first in range(0, self.queries, _BLOCK):
            areas = [area_at(query) for query in range(first, min(first + _BLOCK, self.queries))]
            found = search(
                model, x[rows], y[rows], x_adv[rows], threat, generator.fork(first, rows=rows), areas
            )
            x_adv[rows] = found.points
            rows = rows[found.scores <= 0]
            if not len(rows):
                break
        return x_adv


def area_at(query: float) -> float:
    """The fraction of the image that a square covers, on the paper's schedule."""
    return _FIRST_AREA / 2 ** bisect_left(_HALVINGS, query)


def small_areas(queries: int) -> list[float]:
    """A schedule for a search that starts from a good point. On MNIST the squares have sides of 2 to 6."""
    return [_SMALL_AREAS[query % len(_SMALL_AREAS)] for query in range(queries)]


@torch.no_grad()
def search(
    model: Callable[[Tensor], Tensor],
    x: Tensor,
    y: Tensor,
    start: Tensor,
    threat: ThreatModel,
    generator: ImageGenerator,
    areas: Sequence[float],
    proposals: int = 1,
) -> BestIterate:
    """One pass for each of `areas`, which tries `proposals` squares on each image and keeps the best.

    Nothing here waits for the device.
    """
    best = BestIterate(start)
    best.offer(start, harm(model(start), y))
    draws = generator.uniform(proposals, len(areas), 5 + x.shape[1]).flatten(0, 1)
    x_wide, y_wide = x.repeat_interleave(proposals, 0), y.repeat_interleave(proposals)
    first_proposal = torch.arange(len(x), device=x.device) * proposals
    for area, draw in zip(areas, draws.unbind(1), strict=True):
        side = min(max(1, round(math.sqrt(area * x.shape[2] * x.shape[3]))), *x.shape[2:])
        candidates = threat.kind.propose(
            x_wide, best.points.repeat_interleave(proposals, 0), threat, side, draw
        )
        scores, chosen = harm(model(candidates), y_wide).view(-1, proposals).max(1)
        best.offer(candidates[first_proposal + chosen], scores)
    return best
