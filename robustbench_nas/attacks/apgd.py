"""Auto-PGD (Croce and Hein 2020): PGD with momentum, in which each image halves its own step."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.ascent import Loss, loss_and_gradient, stepped
from robustbench_nas.attacks.best_iterate import BestIterate, until_fooled
from robustbench_nas.attacks.losses import log_odds, rivals, targeted_ratio
from robustbench_nas.attacks.protocol import Precision
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.per_image import per_image
from robustbench_nas.core.results import AttackFamily
from robustbench_nas.core.threat import NORMS, ThreatModel
from robustbench_nas.core.values import Count

_NEW_MOVE = 0.75  # the rest of each move repeats the last one
_RISING_FRACTION = 0.75  # an image whose loss rose in fewer of a phase's steps halves its step


@dataclass(frozen=True, kw_only=True)
class APGD:
    """Auto-PGD on the cross-entropy."""

    threats = NORMS
    family: ClassVar[AttackFamily] = "iterative"
    steps: Count = 100
    restarts: Count = 1
    precision: Precision = "auto"

    @property
    def passes(self) -> float:
        return self.steps * self.restarts

    def __call__(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        def attempt(index: int, rows: Tensor) -> BestIterate:
            best = BestIterate(x[rows])
            loss = best.watch(model, y[rows], log_odds)
            auto_ascend(loss, x[rows], threat, generator.fork(index, rows=rows), self.steps)
            return best

        return until_fooled(x, self.restarts, attempt)


@dataclass(frozen=True, kw_only=True)
class TargetedAPGD:
    """Auto-PGD toward each of the likeliest wrong classes in turn."""

    threats = NORMS
    family: ClassVar[AttackFamily] = "iterative"
    steps: Count = 100
    targets: Count = 9
    precision: Precision = "auto"

    @property
    def passes(self) -> float:
        return self.steps * self.targets

    def __call__(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        with torch.no_grad():
            targets = rivals(model(x), y)[:, : self.targets]

        def attempt(index: int, rows: Tensor) -> BestIterate:
            best = BestIterate(x[rows])
            loss = best.watch(model, y[rows], partial(targeted_ratio, target=targets[rows, index]))
            auto_ascend(loss, x[rows], threat, generator.fork(index, rows=rows), self.steps)
            return best

        return until_fooled(x, targets.shape[1], attempt)


def auto_ascend(loss: Loss, x: Tensor, threat: ThreatModel, generator: ImageGenerator, steps: int) -> None:
    """Take `loss` along Auto-PGD's path from a random start. Nothing here waits for the device."""
    previous = point = threat.sample(x, generator)
    value, gradient = loss_and_gradient(loss, point)
    best, best_gradient = BestIterate(point), BestIterate(gradient)
    best.offer(point, value)
    best_gradient.offer(gradient, value)
    step = torch.full_like(value, 2 * threat.eps)
    halved = torch.ones_like(value, dtype=torch.bool)
    weight = 1.0
    for length in _phases(steps):
        rises, best_before = torch.zeros_like(value), best.scores
        for _ in range(length):
            ahead = threat.project(stepped(point, gradient, per_image(step, x), threat), x)
            move = weight * (ahead - point) + (1 - weight) * (point - previous)
            previous, point, before, weight = point, threat.project(point + move, x), value, _NEW_MOVE
            value, gradient = loss_and_gradient(loss, point)
            rises += value > before
            best.offer(point, value)
            best_gradient.offer(gradient, value)
        halved = (rises <= _RISING_FRACTION * length) | (~halved & (best.scores <= best_before))
        step = torch.where(halved, step / 2, step)
        point = torch.where(per_image(halved, x), best.points, point)
        gradient = torch.where(per_image(halved, x), best_gradient.points, gradient)


def _phases(steps: int) -> list[int]:
    """Lengths that add up to `steps`: 22% of them, then 3% fewer each time, down to 6%."""
    lengths: list[int] = []
    while (left := steps - sum(lengths)) > 0:
        percent = max(22 - 3 * len(lengths), 6)
        lengths.append(min(left, max(1, steps * percent // 100)))
    return lengths
