"""The cascade: cheap attacks on every image, and costly ones only where an image can still be broken."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from robustbench_nas.attacks.gradient_faults import FAULTY_SHARE
from robustbench_nas.attacks.protocol import Findings, Pool
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.attacks.square import area_at
from robustbench_nas.attacks.standings import Standings
from robustbench_nas.core.records import AttackFamily
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import Positive

_SURVEY_STEPS = 5
_SURVEY_CLASSES = 24  # further blocks of this many follow while they break images
_CLIMBS = ((20, 1.0), (100, 0.1))  # steps, and the most pairs per image that are tried on hope alone
_RESTART_STEPS = 30
_REFINE_QUERIES = 250
_SQUARE_QUERIES = 5000
_ROUNDS = 8
_PATIENCE = 2
_FIRST_GROUP = 32
_CONTROLS = 16


@dataclass(frozen=True, kw_only=True)
class Cascade:
    """Targeted gradient attacks and Square, on the images closest to breaking. `effort` scales every budget."""

    family: ClassVar[AttackFamily] = "suite"
    effort: Annotated[Positive, Field(le=100)] = 1.0

    def __call__(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        return self.attack_pool(Pool(model, x, y, threat, generator, batch_size=len(x))).x_adv

    def attack_pool(self, pool: Pool) -> Findings:
        if pool.threat.eps == 0:
            return Findings(pool.x)
        standings = Standings(pool)
        self._survey(standings)
        pool.progress(0.4)
        blind = standings.without_gradient()
        useless = len(blind) > max(1, FAULTY_SHARE * len(pool.x))
        self._climb(standings)
        pool.progress(0.6)
        survivors = _left(standings)
        useless = useless or self._ranking_fails(standings)
        rows = standings.closest_images() if useless else blind[standings.unbroken[blind]]
        standings.search_afresh(rows, self._scaled(_SQUARE_QUERIES))
        pool.progress(0.7)
        self._repeat(standings, lambda: self._refine(standings))
        return Findings(standings.points, survivors - _left(standings), useless)

    def _survey(self, standings: Standings) -> None:
        """A few steps toward each wrong class. The likeliest goes first: on a weak model it leaves nothing."""
        steps, classes = self._scaled(_SURVEY_STEPS), standings.targets.shape[1]
        standings.climb(standings.pairs_at(range(1)), steps)
        for first in range(1, classes, _SURVEY_CLASSES):
            before = _left(standings)
            standings.climb(standings.pairs_at(range(first, first + _SURVEY_CLASSES)), steps)
            if _left(standings) == before:
                break

    def _climb(self, standings: Standings) -> None:
        def sweep(steps: int, share: float) -> None:
            pairs = standings.closest_pairs()
            _sweep(
                standings,
                pairs,
                standings.rows_of(pairs),
                score=lambda group: standings.pair_scores.view(-1)[group],
                move=lambda group: standings.climb(group, self._scaled(steps)),
                hope=share * _left(standings),
            )

        for steps, share in _CLIMBS:
            sweep(steps, share)
        self._repeat(standings, lambda: sweep(_RESTART_STEPS, 0.1))

    def _refine(self, standings: Standings) -> None:
        rows = standings.closest_images()
        _sweep(
            standings,
            rows,
            rows,
            score=lambda group: standings.scores[group],
            move=lambda group: standings.refine(group, self._areas()),
            hope=0.25 * len(rows),
        )

    def _ranking_fails(self, standings: Standings) -> bool:
        """Whether Square breaks images far down the ranking about as often as those at its top."""
        rows = standings.closest_images()
        count = min(_CONTROLS, len(rows) // 2)
        if count < 2:
            return False
        far = rows[len(rows) // 2 :]
        top, controls = rows[:count], far[torch.linspace(0, len(far) - 1, count).long()]
        standings.refine(torch.cat([top, controls]), self._areas())
        at_top, far_down = (int((~standings.unbroken[group]).sum()) for group in (top, controls))
        return far_down >= 2 and 2 * far_down >= at_top

    def _repeat(self, standings: Standings, stage: Callable[[], None]) -> None:
        """Run `stage` again for as long as it breaks images."""
        idle = 0
        for _ in range(self._scaled(_ROUNDS, least=2)):
            before = _left(standings)
            stage()
            idle = idle + 1 if _left(standings) == before else 0
            if idle >= self._scaled(_PATIENCE, least=1):
                break

    def _areas(self) -> list[float]:
        queries = self._scaled(_REFINE_QUERIES)
        return [area_at(800 + 5200 * query / queries) for query in range(queries)]

    def _scaled(self, budget: int, least: int = 3) -> int:
        return max(least, round(budget * self.effort))


def _sweep(
    standings: Standings,
    ranked: Tensor,
    rows: Tensor,
    *,
    score: Callable[[Tensor], Tensor],
    move: Callable[[Tensor], None],
    hope: float,
) -> None:
    """Apply `move` down `ranked`, whose images are `rows`, in groups that grow.

    It goes on while the far half of a group still breaks images. Failing that, it goes on for `hope`
    items in all, and only to those that are nearer to breaking than the last group's largest gain.
    """
    size, tried = max(_FIRST_GROUP, standings.free_rows), 0
    while len(ranked):
        group, far_rows = ranked[:size], rows[size // 2 : size]
        before = score(group)
        move(group)
        tried += len(group)
        keep = standings.unbroken[rows[size:]]
        ranked, rows = ranked[size:][keep], rows[size:][keep]
        size = max(size, tried // 2)
        if standings.unbroken[far_rows].all():
            gain = (score(group) - before).max()
            size = min(size, int(hope) - tried, int((score(ranked) + gain > 0).sum()))
            if size <= 0:
                break


def _left(standings: Standings) -> int:
    return int(standings.unbroken.sum())
