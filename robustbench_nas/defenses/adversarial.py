"""Cross-entropy on clean, FGSM or PGD examples."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from torch import Tensor, nn

from robustbench_nas.attacks.ascent import ascend, loss_and_gradient, stepped
from robustbench_nas.attacks.losses import cross_entropy
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import NORMS, ThreatModel
from robustbench_nas.core.values import Count, Fraction, Positive
from robustbench_nas.defenses.protocol import AttackMode, TwoPartLoss, attacked_in
from robustbench_nas.defenses.starts import STARTS, Start, unclipped, uniform_start


def pgd_examples(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    threat: ThreatModel,
    generator: ImageGenerator,
    *,
    steps: int,
    step: float | None = None,
    start: Callable[[Tensor, ThreatModel, ImageGenerator], Tensor] = uniform_start,
) -> Tensor:
    """The last iterate of PGD from a random start, misclassified or not."""
    return ascend(
        lambda x_adv: cross_entropy(model(x_adv), y),
        x,
        start(x, threat, generator),
        threat,
        steps=steps,
        step=threat.default_step(steps) if step is None else step,
    )


def _one_step_in(mode: AttackMode, model: nn.Module) -> AbstractContextManager[None]:
    """The model is in train mode already, and setting that again would slow a step of one pass."""
    return nullcontext() if mode == "train" else attacked_in(mode, model)


class Standard(TwoPartLoss):
    """Cross-entropy on clean images."""

    adversarial = False

    def make_examples(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        return x


@dataclass(frozen=True, kw_only=True)
class FGSMRandomStart(TwoPartLoss):
    """Wong et al. 2020. As in their code, the one step is taken in train mode."""

    threats = NORMS
    step_ratio: Positive = 1.25
    clip_start: bool = True
    """Whether the start is clipped to [0, 1], as in their CIFAR-10 code but not in their MNIST code.

    Clipped, half of MNIST's black pixels start at 0, from where the step ends on the edge of the ball.
    """
    gce: Fraction = 0.0
    """The q of the generalised cross-entropy, (1 - p^q) / q (Zhang and Sabuncu 2018); 0 is the plain one.

    It gives less weight to the images that a network cannot defend, and so more to those that it can.
    """
    mode: AttackMode = "train"

    def training_loss(self, model: nn.Module, x: Tensor, x_adv: Tensor, y: Tensor) -> Tensor:
        losses = cross_entropy(model(x_adv), y)
        return (-(-self.gce * losses).expm1() / self.gce if self.gce else losses).mean()

    def make_examples(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        start, step = uniform_start if self.clip_start else unclipped, self.step_ratio * threat.eps
        with _one_step_in(self.mode, model):
            return pgd_examples(model, x, y, threat, generator, steps=1, step=step, start=start)


@dataclass(frozen=True, kw_only=True)
class NoisyFGSM(TwoPartLoss):
    """N-FGSM (de Jorge et al. 2022): noise beyond the ball, then one step that is not projected back."""

    threats = NORMS
    noise_ratio: Positive = 2.0
    step_ratio: Positive = 1.0
    clip_start: bool = True
    mode: AttackMode = "train"

    def make_examples(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        wider = threat.with_eps(self.noise_ratio * threat.eps)
        noisy = (uniform_start if self.clip_start else unclipped)(x, wider, generator)
        with _one_step_in(self.mode, model):
            _, gradient = loss_and_gradient(lambda x_adv: cross_entropy(model(x_adv), y), noisy)
        return stepped(noisy, gradient, self.step_ratio * threat.eps, threat).clamp(0, 1)


@dataclass(frozen=True, kw_only=True)
class PGDTraining(TwoPartLoss):
    """Madry et al. 2018."""

    steps: Count = 7
    step: Positive | None = None
    mode: AttackMode = "train"
    start: Start = "authors"

    def make_examples(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        start = STARTS.get(self.start, uniform_start)
        with attacked_in(self.mode, model):
            return pgd_examples(model, x, y, threat, generator, steps=self.steps, step=self.step, start=start)
