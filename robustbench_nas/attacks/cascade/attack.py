"""The cascade: cheap attacks on every image, and costly ones only where an image can still be broken."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from robustbench_nas.attacks.best_iterate import is_random
from robustbench_nas.attacks.cascade.climbing import BOLD, Gait
from robustbench_nas.attacks.cascade.margins import PoolMargins
from robustbench_nas.attacks.gradient_faults import FAULTY_FRACTION
from robustbench_nas.attacks.protocol import Findings, Pool, Precision
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.attacks.square import small_areas
from robustbench_nas.core.results import AttackFamily
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import Positive


class _Round(NamedTuple):
    steps: int
    hope: float
    """How many pairs it may try for each surviving image, beyond those that its successes earn."""
    gait: Gait = BOLD


@dataclass(frozen=True)
class _Search:
    """Ever longer climbs for ever fewer pairs, and then new starts for the closest."""

    climbs: tuple[_Round, ...]
    restarts: _Round
    group: int
    """How many pairs a round tries at least."""


_CAREFUL = Gait(stride=0.5, momentum=0.5)
_QUICK = _Search((_Round(25, 0.15, _CAREFUL), _Round(100, 0.05)), _Round(20, 0.05, _CAREFUL), 8)
_THOROUGH = _Search((_Round(20, 0.5), _Round(100, 0.1)), _Round(30, 0.1), 32)
_WIDE_SURVEY = _Round(6, 0.4)
_WIDE = _Search((_Round(16, 1), _Round(50, 0.3)), _Round(20, 0.2), 4)
_OPENING_STEPS = 2
_SCREENING, _SHORT_CLIMB = _Round(3, 2), _Round(8, 0.6, _CAREFUL)
_SURVEY_STEPS = 5
_BLOCK = 24  # Classes are tried in blocks of this many, for as long as a block breaks images.
_APPROACHES = _Round(50, 0.25)
# A model is rugged if long climbs break so many of the images that the short ones left far from breaking.
_FEWEST_LATE, _LATE_FRACTION = 3, 0.02
_FAR = 0.1  # This is a fraction of what the short climbs gained on the image.
_REFINE_QUERIES = 250
_REFINE_FRACTION = 0.25
_WIDENING = 8  # each image that Square breaks earns this many others a place in its next rounds
_SQUARE_QUERIES = 5000
_CONTROLS, _TRIAL_CONTROLS = 16, 12
_TRIAL_QUERIES = 28
_NOTABLE_GAIN, _LARGE_GAIN = 0.02, 0.1  # These are fractions of what gradients gained on the image.
_RETRY_STEPS, _RETRIED_CLASSES = 60, 2
_REACH = 1.5  # times the largest gain seen
_ROUNDS, _ROUNDS_IF_RANDOM = 10, 2
_PATIENCE = 3

_Move = Callable[[Tensor, int, Gait], None]
"""It takes so many steps with some pairs."""


@dataclass(frozen=True, kw_only=True)
class Cascade:
    """Targeted gradient attacks and Square, on the images closest to breaking."""

    family: ClassVar[AttackFamily] = "suite"
    version: ClassVar[int] = 3
    effort: Annotated[Positive, Field(le=100)] = 1.0
    """Scales the number of steps, queries and rounds."""
    precision: Precision = "auto"

    @property
    def passes(self) -> float:
        return 10 + 24 * self.effort

    def __call__(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        return self.attack_pool(Pool(model, x, y, threat, generator, batch_size=len(x))).x_adv

    def attack_pool(self, pool: Pool) -> Findings:
        if pool.threat.is_empty:
            return Findings(pool.x)
        margins, kind = PoolMargins(pool), pool.threat.kind
        if not kind.is_continuous:
            return self._search_widely(margins)
        # A random model's single gradients and Square's single passes are mostly luck.
        is_rugged = is_random(pool.model) or self._search_quickly(margins)
        pool.progress(0.4)
        blind = margins.without_gradient()
        gain = 0.0 if is_random(pool.model) else self._gain_of_square(margins)
        if is_rugged or len(blind) or gain > _LARGE_GAIN or kind.is_rugged:
            self._by_blocks(margins, partial(self._survey, margins))
            blind = blind[margins.unbroken[blind]]
            self._climb(margins, _THOROUGH)
        pool.progress(0.6)
        is_faulty = _are_too_many(blind, pool)
        needs_square = is_faulty if is_random(pool.model) else len(blind) or gain > _NOTABLE_GAIN
        return self._use_square(margins, blind, is_faulty) if needs_square else Findings(margins.points)

    def _search_widely(self, margins: PoolMargins) -> Findings:
        """Gradients see too little of such a threat, so what a random search adds is no sign of masking."""
        pool = margins.pool
        self._open(margins)
        # A few gradient steps rank too badly here for any image, or a close image's classes, to be left out.
        steps = self._scaled(_WIDE_SURVEY.steps)
        margins.climb(margins.best_pairs(margins.closest_images(), 1).flatten(), steps)
        close = margins.closest_images()[: max(_WIDE.group, int(_WIDE_SURVEY.hope * _left(margins)))]
        margins.climb(margins.best_pairs(close, _BLOCK)[:, 1:].flatten(), steps)
        if pool.x.is_cpu:  # The next climbs are too long to fill their calls with hopeless pairs.
            margins.sizing = replace(margins.sizing, least_group=0)
        self._climb(margins, _WIDE)
        pool.progress(0.6)
        blind = margins.without_gradient()
        is_faulty = _are_too_many(blind, pool)
        if queries := _SQUARE_QUERIES if is_faulty else pool.threat.kind.samples:
            margins.search_afresh(margins.closest_images(), self._scaled(queries))
        else:
            margins.search_afresh(blind, self._scaled(_SQUARE_QUERIES))
        return Findings(margins.points, gradients_useless=is_faulty)

    def _open(self, margins: PoolMargins) -> None:
        """Tries each image's likeliest wrong class, and then its most promising ones, in a few steps."""
        margins.climb(margins.pairs_at(range(1)), self._scaled(_OPENING_STEPS, least=2), _CAREFUL)
        self._by_blocks(margins, partial(self._screen, margins))

    def _search_quickly(self, margins: PoolMargins) -> bool:
        """Does what suffices for a smooth model. Returns whether the long climbs showed it to be rugged."""
        with margins.drafting():
            self._open(margins)
            self._round(margins, margins.climb, _SHORT_CLIMB, _QUICK.group)
        left = _left(margins)
        was_far = margins.scores < _FAR * (margins.clean_scores - margins.scores)
        self._climb(margins, _QUICK)
        return int((was_far & ~margins.unbroken).sum()) >= max(_FEWEST_LATE, _LATE_FRACTION * left)

    @staticmethod
    def _by_blocks(margins: PoolMargins, attempt: Callable[[Tensor], None]) -> None:
        for first in range(0, margins.targets.shape[1], _BLOCK):
            before = _left(margins)
            attempt(margins.pairs_at(range(first, first + _BLOCK)))
            if _left(margins) == before:
                break

    def _screen(self, margins: PoolMargins, pairs: Tensor) -> None:
        """Ranks the pairs by one gradient each, and takes a few steps with the most promising."""
        pairs = pairs[margins.predicted_scores(pairs).argsort(descending=True, stable=True)]
        _sweep(
            margins,
            pairs,
            margins.rows_of(pairs),
            score=lambda group: margins.pair_scores[group],
            move=lambda group: margins.climb(group, self._scaled(_SCREENING.steps), _CAREFUL),
            group=_QUICK.group,
            owed=int(_SCREENING.hope * _left(margins)),
        )

    def _survey(self, margins: PoolMargins, pairs: Tensor) -> None:
        """Takes a few steps with every pair. The likeliest classes go first, since they break the most."""
        is_likeliest = pairs % margins.targets.shape[1] == 0
        for part in (pairs[is_likeliest], pairs[~is_likeliest]):
            unbroken = part[margins.unbroken[margins.rows_of(part)]]
            margins.climb(unbroken, self._scaled(_SURVEY_STEPS), is_rough=True)

    def _climb(self, margins: PoolMargins, search: _Search) -> None:
        def climb(move: _Move) -> None:
            for budget in search.climbs:
                self._round(margins, move, budget, search.group)
            # A random model's noise would pass for progress, and keep the rounds going.
            rounds = _ROUNDS_IF_RANDOM if is_random(margins.pool.model) else _ROUNDS
            self._repeat(margins, lambda _: self._round(margins, move, search.restarts, search.group), rounds)

        kind = margins.pool.threat.kind
        # The walk ends just across the boundary, which for a random model is no better than a toss.
        if kind.walks_boundary and not is_random(margins.pool.model):
            self._repeat(margins, lambda _: self._round(margins, margins.approach, _APPROACHES, search.group))
        climb(margins.climb)
        for gait in kind.more_gaits:
            climb(lambda pairs, steps, _, gait=gait: margins.climb(pairs, steps, gait))  # type: ignore[misc]

    def _round(self, margins: PoolMargins, move: _Move, budget: _Round, group: int) -> bool:
        pairs = margins.closest_pairs()
        return _sweep(
            margins,
            pairs,
            margins.rows_of(pairs),
            score=lambda part: margins.pair_scores[part],
            move=lambda part: move(part, self._scaled(budget.steps), budget.gait),
            group=group,
            hope=int(budget.hope * _left(margins)),
        )

    def _use_square(self, margins: PoolMargins, blind: Tensor, is_faulty: bool) -> Findings:
        survivors = margins.closest_images()
        useless = is_faulty or self._ranking_fails(margins)
        rows = margins.closest_images() if useless else blind[margins.unbroken[blind]]
        margins.search_afresh(rows, self._scaled(_SQUARE_QUERIES))
        margins.pool.progress(0.7)
        self._repeat(margins, lambda idle: self._refine(margins, len(survivors) - _left(margins), idle))
        gain = _beyond_gradients(margins, survivors[~margins.unbroken[survivors]])
        return Findings(margins.points, gain, gradients_useless=is_faulty or (useless and gain > 1))

    def _refine(self, margins: PoolMargins, broken_by_square: int, idle: int) -> bool:
        rows = margins.closest_images()
        hope = int(_REFINE_FRACTION * len(rows) / 2**idle)
        return _sweep(
            margins,
            rows,
            rows,
            score=lambda group: margins.scores[group],
            move=lambda group: margins.refine(group, self._areas()),
            group=_THOROUGH.group,
            hope=hope,
            owed=min(hope, _WIDENING * broken_by_square),
        )

    def _gain_of_square(self, margins: PoolMargins) -> float:
        """Returns the most that a few queries add, as a fraction of what gradients gained on that image."""
        rows = margins.closest_images()
        if not len(rows):
            return 0.0
        rows = torch.cat(_controls(rows, _TRIAL_CONTROLS)) if len(rows) > 2 * _TRIAL_CONTROLS else rows
        before = margins.scores[rows]
        margins.refine(rows, small_areas(self._scaled(_TRIAL_QUERIES)))
        gains = (margins.scores[rows] - before) / (before - margins.clean_scores[rows])
        return float(gains.nan_to_num(nan=0).masked_fill(~margins.unbroken[rows], torch.inf).max())

    def _ranking_fails(self, margins: PoolMargins) -> bool:
        """Whether Square breaks images far down the ranking about as often as those at its top."""
        top, controls = _controls(margins.closest_images(), _CONTROLS)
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


def _are_too_many(blind: Tensor, pool: Pool) -> bool:
    """Whether so many images lack a gradient that the model's gradients are useless."""
    return len(blind) > max(1, FAULTY_FRACTION * len(pool.x))


def _controls(ranked: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The closest images, and as many from across the far half."""
    count, far = min(most, len(ranked) // 2), ranked[len(ranked) // 2 :]
    return ranked[:count], far[torch.linspace(0, len(far) - 1, count).long()]


def _sweep(
    margins: PoolMargins,
    ranked: Tensor,
    rows: Tensor,
    *,
    score: Callable[[Tensor], Tensor],
    move: Callable[[Tensor], None],
    group: int,
    hope: int = 0,
    owed: int = 0,
) -> bool:
    """Apply `move` down `ranked`, whose images are `rows`. Returns whether any item is still within reach.

    It tries the first `owed` items, and goes twice as far down as the last one that it broke. Beyond
    that it tries `hope` items in all, and only those within reach of the gains that it has seen.
    """
    group = max(group, margins.sizing.least_group)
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
