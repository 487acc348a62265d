"""Attacks with a fixed step: FGSM, BIM, MI-FGSM, PGD and PGD on the margin."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.ascent import ascend
from robustbench_nas.attacks.best_iterate import BestIterate, drops_fooled, is_hurried, until_fooled
from robustbench_nas.attacks.losses import log_odds, margin
from robustbench_nas.attacks.protocol import Precision
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.per_image import per_image
from robustbench_nas.core.results import AttackFamily, ResultWarning
from robustbench_nas.core.threat import NORMS, ThreatModel
from robustbench_nas.core.values import Count, NonNegative, Positive
from robustbench_nas.core.warning_codes import Code

_MANY_STEPS = 5


def reach_warnings(steps: int, step: float | None, threat: ThreatModel) -> list[ResultWarning]:
    if step is None or steps * step >= threat.eps * (1 - 1e-9):
        return []
    message = (
        f"Its steps ({steps} of {step:g}) cover a distance of {steps * step:g} at most, "
        f"less than eps ({threat.eps:g}), so this attack overstates robustness."
    )
    return [Code.SHORT_REACH(message)]


@dataclass(frozen=True, kw_only=True)
class FGSM:
    """One step of size eps along the cross-entropy's gradient."""

    threats = NORMS
    family: ClassVar[AttackFamily] = "one-step"
    passes: ClassVar[float] = 1

    def __call__(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        return ascend(lambda x_adv: log_odds(model(x_adv), y), x, x, threat, steps=1, step=threat.eps)


@dataclass(frozen=True, kw_only=True)
class _Iterative:
    steps: Count = 10
    step: Positive | None = None
    precision: Precision = "auto"

    @property
    def family(self) -> AttackFamily:
        return "iterative" if self.steps > 1 else "one-step"

    @property
    def passes(self) -> float:
        return self.steps

    def warnings_about(self, threat: ThreatModel) -> list[ResultWarning]:
        return reach_warnings(self.steps, self.step, threat)

    def _criterion(self, logits: Tensor, y: Tensor) -> Tensor:
        return log_odds(logits, y)

    def _run(
        self,
        model: nn.Module,
        x: Tensor,
        y: Tensor,
        threat: ThreatModel,
        start: Tensor,
        momentum: float = 0.0,
        is_final: bool = True,
    ) -> BestIterate:
        """The most misclassified iterate; the last one for an image that none fooled."""
        best = BestIterate(x)
        loss = (best.watch_unfooled if drops_fooled(model) else best.watch)(model, y, self._criterion)
        step = self.step or threat.default_step(self.steps)
        last = ascend(loss, x, start, threat, steps=self.steps, step=step, momentum=momentum)
        # An unfooled image gets the last iterate anyway, so this look only strengthens the fooled ones.
        is_enough = drops_fooled(model) or (is_hurried(model) and self.steps >= _MANY_STEPS)
        if not (is_final and is_enough):
            with torch.no_grad():
                loss(last)
        best.points = torch.where(per_image(best.scores > 0, x), best.points, last)
        return best


@dataclass(frozen=True, kw_only=True)
class BIM(_Iterative):
    """Iterated FGSM from the clean image."""

    threats = NORMS

    def __call__(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        return self._run(model, x, y, threat, x).points


@dataclass(frozen=True, kw_only=True)
class MIFGSM(_Iterative):
    """BIM with momentum."""

    threats = NORMS
    decay: NonNegative = 1.0

    def __call__(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        return self._run(model, x, y, threat, x, self.decay).points


@dataclass(frozen=True, kw_only=True)
class PGD(_Iterative):
    """BIM from random starts."""

    steps: Count = 20
    restarts: Count = 1

    @property
    def passes(self) -> float:
        return self.steps * self.restarts

    def __call__(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        def attempt(index: int, rows: Tensor) -> BestIterate:
            start = threat.sample(x[rows], generator.fork("start", index, rows=rows))
            return self._run(model, x[rows], y[rows], threat, start, is_final=index == self.restarts - 1)

        return until_fooled(x, self.restarts, attempt)


@dataclass(frozen=True, kw_only=True)
class MarginPGD(PGD):
    """PGD on the logit margin: the CW100 of the papers."""

    steps: Count = 100

    def _criterion(self, logits: Tensor, y: Tensor) -> Tensor:
        return margin(logits, y)
