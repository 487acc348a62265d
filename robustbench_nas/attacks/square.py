"""Square (Andriushchenko et al. 2020): random search that changes one square at a time, with no gradients."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.ascent import stepped
from robustbench_nas.attacks.best_iterate import BestIterate, harm
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.norms import per_image
from robustbench_nas.core.results import AttackFamily
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import Count

_FIRST_AREA = 0.8
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # the queries after which squares shrink
_BLOCK = 100  # queries between looks at which images are left
_SMALL_AREAS = (0.045, 0.012, 0.02, 0.005, 0.03, 0.012, 0.005)
_TILES = 5
_L1_PUSH = 2.0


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
        x_adv, rows = first_guess(x, threat, generator), torch.arange(len(x), device=x.device)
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


def first_guess(x: Tensor, threat: ThreatModel, generator: ImageGenerator) -> Tensor:
    """Vertical stripes in L-infinity, tiles of random sign in L2, scattered pixels in L1."""
    return {"linf": _stripes, "l2": _tiles, "l1": _specks}[threat.norm](x, threat, generator)


def _stripes(x: Tensor, threat: ThreatModel, generator: ImageGenerator) -> Tensor:
    return threat.project(x + threat.eps * _signs(generator.uniform(x.shape[1], 1, x.shape[3])), x)


def _tiles(x: Tensor, threat: ThreatModel, generator: ImageGenerator) -> Tensor:
    _, channels, height, width = x.shape
    down, across = ((torch.arange(size, device=x.device) + 0.5) * _TILES / size for size in (height, width))
    tiles = _signs(generator.uniform(channels, _TILES, _TILES))[:, :, down.long()][:, :, :, across.long()]
    return _onto_sphere(tiles * _dipole(down.frac()[:, None], across.frac()), x, threat)


def _specks(x: Tensor, threat: ThreatModel, generator: ImageGenerator) -> Tensor:
    return stepped(x, generator.normal(*x.shape[1:]), threat.eps, threat)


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
    propose = {"linf": _propose_linf, "l2": _propose_l2, "l1": _propose_l1}[threat.norm]
    draws = generator.uniform(proposals, len(areas), 5 + x.shape[1]).flatten(0, 1)
    x_wide, y_wide = x.repeat_interleave(proposals, 0), y.repeat_interleave(proposals)
    first_proposal = torch.arange(len(x), device=x.device) * proposals
    for area, draw in zip(areas, draws.unbind(1), strict=True):
        side = min(max(1, round(math.sqrt(area * x.shape[2] * x.shape[3]))), *x.shape[2:])
        candidates = propose(x_wide, best.points.repeat_interleave(proposals, 0), threat, side, draw)
        scores, chosen = harm(model(candidates), y_wide).view(-1, proposals).max(1)
        best.offer(candidates[first_proposal + chosen], scores)
    return best


def _propose_linf(x: Tensor, current: Tensor, threat: ThreatModel, side: int, draw: Tensor) -> Tensor:
    """Move a square to the ball's edge, each channel up or down."""
    inside = _inside(*_window(x, side, draw[:, :2]))
    shift = threat.eps * _signs(draw[:, 5:, None, None])
    # A square that is already there goes the other way, so that no pass is wasted.
    change = ((x + shift).clamp(0, 1) - current).abs() * inside
    shift = torch.where(per_image(change.flatten(1).amax(1) > 0, x), shift, -shift)
    return torch.where(inside, (x + shift).clamp(0, 1), current)


def _propose_l2(x: Tensor, current: Tensor, threat: ThreatModel, side: int, draw: Tensor) -> Tensor:
    """Clear one square, and spend its budget and any that is unused on another."""
    delta, side = current - x, min(max(side, 3), *x.shape[2:])
    down, across = _window(x, side, draw[:, :2])
    inside = _inside(down, across)
    either = inside | _inside(*_window(x, side, draw[:, 2:4]))
    pattern = torch.where(per_image(draw[:, 4] < 0.5, x), _dipole(down, across), _dipole(across, down))
    shape = _unit(_unit(pattern * inside) * _signs(draw[:, 5:, None, None]) + _unit(delta * inside))
    unused = (threat.eps**2 - per_image(threat.size(delta).square(), x)).clamp_min(0) / x.shape[1]
    budget = (unused + (delta * either).square().sum((2, 3), keepdim=True)).sqrt()
    return _onto_sphere(delta * ~either + shape * budget, x, threat)


def _propose_l1(x: Tensor, current: Tensor, threat: ThreatModel, side: int, draw: Tensor) -> Tensor:
    """Clear one square, and push a smaller one toward 0 or 1. The projection takes the rest of its cost."""
    kept = (current - x) * ~_inside(*_window(x, side, draw[:, 2:4]))
    inside = _inside(*_window(x, math.isqrt(side), draw[:, :2]))
    push = inside * _signs(draw[:, 5:, None, None]) * per_image(_L1_PUSH * draw[:, 4], x)
    return threat.project(x + kept + push, x)


def _window(x: Tensor, side: int, draw: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's and column's place in a random square: between 0 and 1 inside it."""
    down, across = (
        (torch.arange(size, device=x.device) + 0.5 - (corner[:, None] * (size - side + 1)).floor()) / side
        for size, corner in zip(x.shape[2:], draw.unbind(1), strict=True)
    )
    return down[:, None, :, None], across[:, None, None, :]


def _inside(down: Tensor, across: Tensor) -> Tensor:
    return ((down - 0.5).abs() < 0.5) & ((across - 0.5).abs() < 0.5)


def _dipole(down: Tensor, across: Tensor) -> Tensor:
    """A peak above a trough, on the unit square."""
    return (2 * math.pi * down).sin() ** 3 * (math.pi * across).sin() ** 3


def _signs(uniform: Tensor) -> Tensor:
    return (uniform - 0.5).sign()


def _unit(delta: Tensor) -> Tensor:
    return delta / delta.square().sum((2, 3), keepdim=True).sqrt().clamp_min(1e-12)


def _onto_sphere(delta: Tensor, x: Tensor, threat: ThreatModel) -> Tensor:
    return (x + threat.eps * threat.steepest(delta)).clamp(0, 1)
