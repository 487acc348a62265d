"""Adversarial training and TRADES with an inner attack that learns alongside the classifier."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.losses import cross_entropy
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import Count, NonNegative, Positive
from robustbench_nas.defenses.protocol import AttackMode, attacked_in
from robustbench_nas.defenses.rnn_optimizer import RNNOptimizer
from robustbench_nas.defenses.trades import divergence_from_clean, nudged, trades_loss


class _LearnedAttackDefense(nn.Module):
    def __init__(
        self,
        *,
        steps: Count = 10,
        step: Positive | None = None,
        hidden: Count = 10,
        lr: Positive = 0.001,
        mode: AttackMode = "train",
    ) -> None:
        super().__init__()
        self.steps, self.step, self.mode = steps, step, mode
        self.attacker = RNNOptimizer(hidden)
        self.adam = torch.optim.Adam(self.attacker.parameters(), lr=lr, maximize=True)

    def attack_and_learn(
        self, loss: Callable[[Tensor], Tensor], x: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        step = self.step or threat.default_step(self.steps)
        start = nudged(x, threat, generator)
        x_adv, gain = self.attacker.unroll(loss, x, start, threat, steps=self.steps, step=step)
        self.adam.zero_grad()
        gain.backward()
        self.adam.step()
        return x_adv

    def get_extra_state(self) -> dict[str, Any]:
        return self.adam.state_dict()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.adam.load_state_dict(state)


class RNNAdv(_LearnedAttackDefense):
    def forward(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        with attacked_in(self.mode, model):
            x_adv = self.attack_and_learn(lambda x_adv: cross_entropy(model(x_adv), y), x, threat, generator)
        return cross_entropy(model(x_adv), y).mean()


class RNNTRADES(_LearnedAttackDefense):
    def __init__(
        self,
        *,
        steps: Count = 10,
        step: Positive | None = None,
        hidden: Count = 10,
        lr: Positive = 0.001,
        beta: NonNegative = 6.0,
        mode: AttackMode = "eval",
    ) -> None:
        super().__init__(steps=steps, step=step, hidden=hidden, lr=lr, mode=mode)
        self.beta = beta

    def forward(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        with attacked_in(self.mode, model):
            x_adv = self.attack_and_learn(divergence_from_clean(model, x), x, threat, generator)
        return trades_loss(model, x, x_adv, y, self.beta)
