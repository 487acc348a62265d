"""What an attack is.

An attack is a callable, and needs nothing else. The evaluator also reads these, where they exist:

- `family`: an `AttackFamily`, by which outcomes are compared. The default is "other".
- `warnings_about(threat)`: warnings about the attack's own settings. It may raise `InputError`.
- `threats`: the names of the kinds of threat that it serves. Without it, it serves all.
- `passes`: for time estimates, the usual gradient passes per image; a forward pass alone counts 0.4.
- `needs_the_original`: if true, it gets the model itself, and neither a stand-in nor a faster copy.
- `averages_itself`: if true, it gets single passes of a random model, and not their mean.
- `precision`: "bf16", or "auto" for bf16 where the hardware has it. The attack then runs on a draft of the
  model first, and again in float32 on the images that come close to breaking.
- `attack_pool`: see `PoolAttack`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

from torch import Tensor, nn

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import ThreatModel

Precision = Literal["auto", "fp32", "bf16"]


class Attack(Protocol):
    """Any callable of this shape. It proposes images, and the evaluator judges them.

    >>> def noise(model, x, y, threat, generator):
    ...     return threat.sample(x, generator)
    >>> result = rb.evaluate(model, images, labels, eps=0.1, attacks=[noise])
    >>> result.attack_accuracy["noise"] <= result.clean_accuracy
    True
    """

    def __call__(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator, /
    ) -> Tensor:
        """One allowed image for each of the batch `x`, misclassified if possible."""


@dataclass(frozen=True)
class Pool:
    """More images than the model takes at once."""

    model: nn.Module
    x: Tensor
    y: Tensor
    threat: ThreatModel
    generator: ImageGenerator
    batch_size: int
    progress: Callable[[float], None] = lambda _: None
    draft: nn.Module | None = None
    """A cheaper model with nearly the same gradients. What it finds must be finished on `model`."""


@dataclass(frozen=True)
class Findings:
    x_adv: Tensor
    gradient_free_only: int = 0
    """How many images a gradient-free attack broke after the gradient attacks had failed."""
    gradients_useless: bool = False


@runtime_checkable
class PoolAttack(Protocol):
    """An attack that shares its effort among images, and so makes its own batches."""

    def attack_pool(self, pool: Pool) -> Findings: ...
