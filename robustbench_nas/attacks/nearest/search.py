"""Which moves are made on which images, to find each one's nearest misclassified point."""

from collections.abc import Callable

import torch
from torch import Tensor

from robustbench_nas.attacks.best_iterate import is_random
from robustbench_nas.attacks.nearest.moves import PoolDistances
from robustbench_nas.attacks.protocol import Pool
from robustbench_nas.attacks.square import small_areas

PASSES = 200
"""About as many gradient passes as it takes for an image."""
_CLASSES, _SURVEY_STEPS = 12, 6
_LIKELY_PAIRS, _LIKELY_WITHIN, _LIKELY_STEPS = 3, 1.25, 20
_POLISH_STEPS, _POLISH_RATE = 30, 0.5
_RESTARTS, _RESTART_STEPS = 6, 30
_QUERIES, _SQUARE_ROUNDS = 140, 16
_CONTROLS = 24
_GAIN = 0.0015  # A distance that falls by a smaller fraction has stood still.
_COMMON = 0.12


def nearest_points(pool: Pool) -> tuple[Tensor, Tensor]:
    """For each image, the nearest misclassified point found, and whether there is one.

    The pool's eps is only a first guess of the distances.
    """
    found = PoolDistances(pool, _CLASSES)
    rows = torch.arange(len(pool.x), device=pool.x.device)
    found.descend(
        torch.arange(found.targets.numel(), device=rows.device), _SURVEY_STEPS, start="clean", rate=1
    )
    pool.progress(0.3)
    found.descend(
        found.closest_pairs(rows, _LIKELY_PAIRS, _LIKELY_WITHIN), _LIKELY_STEPS, start="random", rate=2
    )
    found.borrow(rows[found.distances.isinf()])
    rows = rows[found.distances.isfinite()]
    found.descend(
        found.closest_pairs(rows, 1, 1), _POLISH_STEPS, start="nearest", rate=_POLISH_RATE, spread=True
    )
    pool.progress(0.6)

    def restart(chosen: Tensor, number: int) -> None:
        pairs = found.closest_pairs(chosen, 2, 1.05)
        found.descend(pairs, _RESTART_STEPS, start="random", rate=2, spread=number % 2 == 0)

    _while_it_helps(found, rows, restart, _RESTARTS)
    pool.progress(0.8)
    if not is_random(pool.model):  # Square would accept lucky passes.
        _while_it_helps(
            found, rows, lambda chosen, _: found.refine(chosen, small_areas(_QUERIES)), _SQUARE_ROUNDS
        )
    found.tighten(rows)
    return found.points, found.distances.isfinite()


def _while_it_helps(
    found: PoolDistances, rows: Tensor, move: Callable[[Tensor, int], None], rounds: int
) -> None:
    """A few controls show whether `move` helps this model. If so, an image gets it until it fails twice."""

    def helped(chosen: Tensor, number: int) -> Tensor:
        before = found.distances[chosen]
        move(chosen, number)
        return found.distances[chosen] < (1 - _GAIN) * before

    if not len(rows) or helped(rows[:_CONTROLS], 0).float().mean() < _COMMON:
        return
    failures = torch.zeros_like(rows)
    for number in range(rounds):
        failures = torch.where(helped(rows, number), 0, failures + 1)
        rows, failures = rows[failures < 2], failures[failures < 2]
        if not len(rows):
            break
