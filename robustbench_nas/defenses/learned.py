"""Defenses whose inner attack learns alongside the classifier."""

from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.ascent import Loss
from robustbench_nas.attacks.learned.attacker import LearnedAttacker
from robustbench_nas.attacks.learned.rnn_optimizer import RNNOptimizer
from robustbench_nas.attacks.learned.unet_generator import UNetGenerator
from robustbench_nas.attacks.losses import cross_entropy
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import NORMS, ThreatModel
from robustbench_nas.core.values import Count, NonNegative, Positive
from robustbench_nas.defenses.protocol import AttackMode, TwoPartLoss, attacked_in
from robustbench_nas.defenses.starts import STARTS, Start, nudged
from robustbench_nas.defenses.trades import divergence_from_clean, trades_loss

Attacker = TypeVar("Attacker", bound=LearnedAttacker)


class LearningDefense(TwoPartLoss, nn.Module, Generic[Attacker]):
    """It is a module, so that its attacker moves to the device and is checkpointed."""

    threats = NORMS

    def __init__(
        self, attacker: Attacker, steps: int, step: float | None, lr: float, mode: AttackMode
    ) -> None:
        super().__init__()
        self.attacker, self.steps, self.step, self.mode = attacker, steps, step, mode
        self.adam = torch.optim.Adam(attacker.parameters(), lr=lr, maximize=True, fused=True, capturable=True)

    def step_size(self, threat: ThreatModel) -> float:
        return self.step or threat.default_step(self.steps)

    def learn(self, x_adv: Tensor, objective: Tensor) -> Tensor:
        """Raise the attacker's objective, and pass its images on."""
        self.adam.zero_grad()
        objective.backward()
        self.adam.step()
        return x_adv


class RNNAdv(LearningDefense[RNNOptimizer]):
    def __init__(
        self,
        *,
        steps: Count = 10,
        step: Positive | None = None,
        hidden: Count = 10,
        lr: Positive = 0.001,
        mode: AttackMode = "train",
        start: Start = "authors",
    ) -> None:
        super().__init__(RNNOptimizer(hidden), steps, step, lr, mode)
        self.start = start

    def make_examples(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        with attacked_in(self.mode, model):
            return self.attack(lambda x_adv: cross_entropy(model(x_adv), y), x, threat, generator)

    def attack(self, loss: Loss, x: Tensor, threat: ThreatModel, generator: ImageGenerator) -> Tensor:
        start = STARTS.get(self.start, nudged)(x, threat, generator)
        step = self.step_size(threat)
        return self.learn(*self.attacker.unroll(loss, x, start, threat, steps=self.steps, step=step))


class RNNTRADES(RNNAdv):
    def __init__(
        self,
        *,
        steps: Count = 10,
        step: Positive | None = None,
        hidden: Count = 10,
        lr: Positive = 0.001,
        beta: NonNegative = 6.0,
        mode: AttackMode = "eval",
        start: Start = "authors",
    ) -> None:
        super().__init__(steps=steps, step=step, hidden=hidden, lr=lr, mode=mode, start=start)
        self.beta = beta

    def make_examples(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        with attacked_in(self.mode, model):
            return self.attack(divergence_from_clean(model, x), x, threat, generator)

    def training_loss(self, model: nn.Module, x: Tensor, x_adv: Tensor, y: Tensor) -> Tensor:
        return trades_loss(model, x, x_adv, y, self.beta)


class L2LDA(LearningDefense[UNetGenerator]):
    def __init__(
        self,
        *,
        steps: Count = 10,
        step: Positive | None = None,
        width: Count = 16,
        diversity: NonNegative = 0.02,
        lr: Positive = 0.001,
        mode: AttackMode = "train",
    ) -> None:
        super().__init__(UNetGenerator(width), steps, step, lr, mode)
        self.diversity = diversity

    def make_examples(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        with attacked_in(self.mode, model):
            unrolled = self.attacker.unroll(
                lambda x_adv: cross_entropy(model(x_adv), y),
                x,
                y.argmax(1) if y.is_floating_point() else y,
                threat,
                generator,
                steps=self.steps,
                step=self.step_size(threat),
                diversity=self.diversity,
            )
        return self.learn(*unrolled)
