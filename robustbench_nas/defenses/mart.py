"""MART (Wang et al. 2020): a boosted cross-entropy, and a penalty that is larger for uncertain images."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.losses import cross_entropy
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import NORMS, ThreatModel
from robustbench_nas.core.values import Count, NonNegative, Positive
from robustbench_nas.defenses.adversarial import pgd_examples
from robustbench_nas.defenses.protocol import AttackMode, TwoPartLoss, attacked_in
from robustbench_nas.defenses.starts import STARTS, Start, nudged
from robustbench_nas.defenses.trades import divergence


@dataclass(frozen=True, kw_only=True)
class MART(TwoPartLoss):
    """Wang et al. 2020. `beta` is the paper's lambda."""

    threats = NORMS
    steps: Count = 10
    step: Positive | None = None
    beta: NonNegative = 5.0
    mode: AttackMode = "train"
    start: Start = "authors"

    def make_examples(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        start = STARTS.get(self.start, nudged)
        with attacked_in(self.mode, model):
            return pgd_examples(model, x, y, threat, generator, steps=self.steps, step=self.step, start=start)

    def training_loss(self, model: nn.Module, x: Tensor, x_adv: Tensor, y: Tensor) -> Tensor:
        clean_logits, logits = model(x), model(x_adv)
        doubt = 1 - _expected(clean_logits.softmax(1), y)
        boosted = cross_entropy(logits, y) - _expected(_log_against_rival(logits), y)
        return (boosted + self.beta * divergence(clean_logits, logits) * doubt).mean()


def _log_against_rival(logits: Tensor) -> Tensor:
    """For each class, log(1 - the largest probability of another). It stays finite when that is near 1."""
    log_probabilities, top = logits.log_softmax(1), logits.topk(2).indices
    without_first, without_second = (
        log_probabilities.scatter(1, rival, -torch.inf).logsumexp(1, keepdim=True)
        for rival in top.split(1, 1)
    )
    return without_first.expand_as(logits).scatter(1, top[:, :1], without_second)


def _expected(by_class: Tensor, y: Tensor) -> Tensor:
    """Each image's value at its label, or the mean under its class probabilities."""
    return (by_class * y).sum(1) if y.is_floating_point() else by_class.gather(1, y[:, None])[:, 0]
