"""Self-adaptive training (Huang, Zhang and Zhang 2020), with the attack and the penalty of TRADES."""

import torch
from torch.nn.functional import one_hot

from robustbench_nas import methods


class SelfAdaptive(methods.Method):
    """Each example's target drifts from its label toward the network's own predictions."""

    def __init__(self, *, beta: float = 6.0, decay: float = 0.9, start: float = 0.7, steps: int = 10):
        super().__init__()
        self.beta, self.decay, self.start, self.steps = beta, decay, start, steps

    def setup(self):
        self.register_per_example("targets", torch.zeros(self.examples, self.classes))

    def loss(self, model, x, y, threat, generator, index):
        x_adv = methods.trades_examples(model, x, threat, generator, steps=self.steps)
        logits, targets = model(x), self.targets[index]
        targets = torch.where(targets.any(1, keepdim=True), targets, one_hot(y, self.classes))
        if self.progress > self.start:
            targets = targets.lerp(logits.detach().softmax(1), 1 - self.decay)
        self.targets[index] = targets
        # An example whose target is in doubt counts for less.
        confidence = targets.amax(1)
        self.log("confidence", confidence)
        clean = (confidence * methods.cross_entropy(logits, targets)).sum() / confidence.sum()
        return clean + self.beta * methods.divergence(logits, model(x_adv)).mean()
