"""The cascade: cheap attacks on every image, and costly ones only where an image can still be broken."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from robustbench_nas.attacks.best_iterate import is_random
from robustbench_nas.attacks.cascade.margins import PoolMargins
from robustbench_nas.attacks.gradient_faults import FAULTY_FRACTION
from robustbench_nas.attacks.protocol import Findings, Pool
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.attacks.square import small_areas
from robustbench_nas.core.results import AttackFamily
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import Positive

_SURVEY_STEPS = 5
_SURVEY_CLASSES = 24  # further blocks of this many follow while they break images
_CLIMBS = ((20, 0.5), (100, 0.1))  # steps, and the pairs per surviving image that are tried on hope
_RESTARTS = (30, 0.1)
_APPROACHES = (50, 0.25)
_REFINE_QUERIES = 250
_REFINE_FRACTION = 0.25
_WIDENING = 8  # each image that Square breaks earns this many others a place in its next rounds
_SQUARE_QUERIES = 5000
_CONTROLS = 16
_TRIAL_QUERIES = 28
_NOTABLE_GAIN = 0.02  # as a fraction of what gradients gained on the image
_RETRY_STEPS, _RETRIED_CLASSES = 60, 2
_REACH = 1.5  # times the largest gain seen
_ROUNDS, _ROUNDS_IF_RANDOM = 10, 2
_PATIENCE = 3


@dataclass(frozen=True, kw_only=True)
class Cascade:
    """Targeted gradient attacks and Square, on the images closest to breaking."""

    family: ClassVar[AttackFamily] = "suite"
    version: ClassVar[int] = 2
    effort: Annotated[Positive, Field(le=100)] = 1.0
    """Scales the number of steps, queries and rounds."""

    @property
    def passes(self) -> float:
        return 25 + 75 * self.effort

    def __call__(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        return self.attack_pool(Pool(model, x, y, threat, generator, batch_size=len(x))).x_adv

    def attack_pool(self, pool: Pool) -> Findings:
        if pool.threat.eps == 0:
            return Findings(pool.x)
        margins = PoolMargins(pool)
        self._survey(margins)
        pool.progress(0.4)
        blind = margins.without_gradient()
        faulty = len(blind) > max(1, FAULTY_FRACTION * len(pool.x))
        self._use_gradients(margins)
        pool.progress(0.6)
        if is_random(pool.model) and not faulty:
            # Square would accept lucky passes, and so undo what the gradients found.
            return Findings(margins.points)
        survivors = margins.closest_images()
        if not len(survivors) or not (len(blind) or self._square_gains(margins)):
            return Findings(margins.points)
        useless = faulty or self._ranking_fails(margins)
        rows = margins.closest_images() if useless else blind[margins.unbroken[blind]]
        margins.search_afresh(rows, self._scaled(_SQUARE_QUERIES))
        pool.progress(0.7)
        self._repeat(margins, lambda idle: self._refine(margins, len(survivors) - _left(margins), idle))
        gain = _beyond_gradients(margins, survivors[~margins.unbroken[survivors]])
        return Findings(margins.points, gain, gradients_useless=faulty or (useless and gain > 1))

    def _survey(self, margins: PoolMargins) -> None:
        """A few steps toward each wrong class. The likeliest goes first: it settles a weak model."""
        steps, classes = self._scaled(_SURVEY_STEPS), margins.targets.shape[1]
        margins.climb(margins.pairs_at(range(1)), steps, is_rough=True)
        for first in range(1, classes, _SURVEY_CLASSES):
            before = _left(margins)
            margins.climb(margins.pairs_at(range(first, first + _SURVEY_CLASSES)), steps, is_rough=True)
            if _left(margins) == before:
                break

    def _use_gradients(self, margins: PoolMargins) -> None:
        def sweep(move: Callable[[Tensor, int], None], steps: int, fraction: float) -> bool:
            pairs = margins.closest_pairs()
            return _sweep(
                margins,
                pairs,
                margins.rows_of(pairs),
                score=lambda group: margins.pair_scores[group],
                move=lambda group: move(group, self._scaled(steps)),
                hope=int(fraction * _left(margins)),
            )

        if margins.pool.threat.norm == "l2":
            self._repeat(margins, lambda _: sweep(margins.approach, *_APPROACHES))

        def climb(move: Callable[[Tensor, int], None]) -> None:
            for budget in _CLIMBS:
                sweep(move, *budget)
            # A random model's noise would pass for progress, and keep the rounds going.
            rounds = _ROUNDS_IF_RANDOM if is_random(margins.pool.model) else _ROUNDS
            self._repeat(margins, lambda _: sweep(move, *_RESTARTS), rounds)

        climb(margins.climb)
        if margins.pool.threat.norm == "l1":
            climb(partial(margins.climb, spread=True))

    def _refine(self, margins: PoolMargins, broken_by_square: int, idle: int) -> bool:
        rows = margins.closest_images()
        hope = int(_REFINE_FRACTION * len(rows) / 2**idle)
        return _sweep(
            margins,
            rows,
            rows,
            score=lambda group: margins.scores[group],
            move=lambda group: margins.refine(group, self._areas()),
            hope=hope,
            owed=min(hope, _WIDENING * broken_by_square),
        )

    def _square_gains(self, margins: PoolMargins) -> bool:
        """Whether a few queries add anything to what gradients found. On a smooth model they do not."""
        rows = margins.closest_images()
        rows = torch.cat(_controls(rows)) if len(rows) > 2 * _CONTROLS else rows
        before = margins.scores[rows]
        margins.refine(rows, small_areas(self._scaled(_TRIAL_QUERIES)))
        gains, after_gradients = margins.scores[rows] - before, before - margins.clean_scores[rows]
        return bool(((gains > _NOTABLE_GAIN * after_gradients) | ~margins.unbroken[rows]).any())

    def _ranking_fails(self, margins: PoolMargins) -> bool:
        """Whether Square breaks images far down the ranking about as often as those at its top."""
        top, controls = _controls(margins.closest_images())
        if len(top) < 2:
            return False
        margins.refine(torch.cat([top, controls]), self._areas())
        at_top, far_down = (int((~margins.unbroken[group]).sum()) for group in (top, controls))
        return far_down >= 2 and 2 * far_down >= at_top

    def _repeat(self, margins: PoolMargins, sweep: Callable[[int], bool], rounds: int = _ROUNDS) -> None:
        """Sweep for as long as that breaks images, and a few times more while some seem within reach.

        `sweep` is told how many sweeps in a row have broken nothing.
        """
        idle = 0
        for _ in range(self._scaled(rounds, least=2)):
            before = _left(margins)
            promising = sweep(idle)
            idle = idle + 1 if _left(margins) == before else 0
            if idle >= (self._scaled(_PATIENCE, least=1) if promising else 1):
                break

    def _areas(self) -> list[float]:
        return small_areas(self._scaled(_REFINE_QUERIES))

    def _scaled(self, budget: int, least: int = 3) -> int:
        return max(least, round(budget * self.effort))


def _controls(ranked: Tensor) -> tuple[Tensor, Tensor]:
    """The closest images, and as many from across the far half."""
    count, far = min(_CONTROLS, len(ranked) // 2), ranked[len(ranked) // 2 :]
    return ranked[:count], far[torch.linspace(0, len(far) - 1, count).long()]


def _sweep(
    margins: PoolMargins,
    ranked: Tensor,
    rows: Tensor,
    *,
    score: Callable[[Tensor], Tensor],
    move: Callable[[Tensor], None],
    hope: int,
    owed: int = 0,
) -> bool:
    """Apply `move` down `ranked`, whose images are `rows`. Returns whether any item is still within reach.

    It tries the first `owed` items, and goes twice as far down as the last one that it broke. Beyond
    that it tries `hope` items in all, and only those within reach of the gains that it has seen.
    """
    group = margins.sizing.group
    start, owed, reach, before = 0, max(owed, group), 0.0, score(ranked)
    while start < len(ranked):
        hoped = min(hope, int((before + reach > 0).sum()))
        if start >= max(owed, hoped):
            break
        stop = min(max(owed, start + group, min(hoped, 2 * start)), len(ranked))
        places = torch.arange(start, stop, device=rows.device)
        places, start = places[margins.unbroken[rows[places]]], stop
        if len(places):
            move(ranked[places])
            after = score(ranked[places])
            reach = max(reach, _REACH * float((after - before[places]).nan_to_num(0, 0, 0).max()))
            owed = max([owed, *(2 * places[after > 0] + 2).tolist()])
    return bool((margins.unbroken[rows] & (score(ranked) + reach > 0)).any())


def _beyond_gradients(margins: PoolMargins, rows: Tensor) -> int:
    """How many of these broken images one more gradient attack still misses.

    It ignores `effort`, or a hurried gradient stage would pass for masking.
    """
    if len(rows) < 2:  # one image is never a warning
        return len(rows)
    pairs = margins.best_pairs(rows, _RETRIED_CLASSES)
    margins.climb(pairs.flatten(), _RETRY_STEPS)
    return int((margins.pair_scores[pairs] <= 0).all(1).sum())


def _left(margins: PoolMargins) -> int:
    return int(margins.unbroken.sum())
