"""TRADES (Zhang et al. 2019): clean cross-entropy plus a penalty on predictions that an attack moves."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from robustbench_nas.attacks.ascent import ascend
from robustbench_nas.attacks.losses import cross_entropy
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import NORMS, ThreatModel
from robustbench_nas.core.values import Count, NonNegative, Positive
from robustbench_nas.defenses.protocol import AttackMode, TwoPartLoss, attacked_in
from robustbench_nas.defenses.starts import STARTS, Start, nudged


def divergence(clean_logits: Tensor, adversarial_logits: Tensor) -> Tensor:
    """KL(clean ‖ adversarial) for each image."""
    return functional.kl_div(
        adversarial_logits.log_softmax(1), clean_logits.log_softmax(1), reduction="none", log_target=True
    ).sum(1)


def divergence_from_clean(model: nn.Module, x: Tensor) -> Callable[[Tensor], Tensor]:
    """The loss that the attack raises: how far the prediction has moved from the clean one."""
    with torch.no_grad():
        clean_logits = model(x)
    return lambda x_adv: divergence(clean_logits, model(x_adv))


def trades_loss(model: nn.Module, x: Tensor, x_adv: Tensor, y: Tensor, beta: float) -> Tensor:
    """The loss that the training lowers."""
    clean_logits = model(x)
    return (cross_entropy(clean_logits, y) + beta * divergence(clean_logits, model(x_adv))).mean()


@dataclass(frozen=True, kw_only=True)
class TRADES(TwoPartLoss):
    """Zhang et al. 2019."""

    threats = NORMS
    steps: Count = 10
    step: Positive | None = None
    beta: NonNegative = 6.0
    mode: AttackMode = "eval"
    start: Start = "authors"

    def make_examples(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        step = self.step or threat.default_step(self.steps)
        with attacked_in(self.mode, model):
            loss = divergence_from_clean(model, x)
            start = STARTS.get(self.start, nudged)(x, threat, generator)
            return ascend(loss, x, start, threat, steps=self.steps, step=step)

    def training_loss(self, model: nn.Module, x: Tensor, x_adv: Tensor, y: Tensor) -> Tensor:
        return trades_loss(model, x, x_adv, y, self.beta)
