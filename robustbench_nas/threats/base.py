"""What a kind of threat is."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from robustbench_nas.attacks.ascent import ascend
from robustbench_nas.attacks.cascade.climbing import Climb, Gait
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import PIXEL_TOLERANCE, ThreatModel

Eps = float | Tensor
TINY = 1e-30


class Threat(ABC):
    """The images that an attacker may make of a clean one. A subclass needs only `sample` and `project`.

    Methods take batches of pixels in [0, 1]. `eps` is the budget, in a unit of the threat's own choice.

    >>> class Brightness(rb.Threat):
    ...     def sample(self, x, eps, generator):
    ...         return (x + eps * generator.uniform(1, 1, 1)).clamp(0, 1)
    ...
    ...     def project(self, x_adv, x, eps):
    ...         return (x + (x_adv - x).amax((1, 2, 3), keepdim=True).clamp(0, eps)).clamp(0, 1)
    >>> result = rb.evaluate(model, images, labels, norm=Brightness, eps=0.2, attacks="pgd")
    >>> result.robust_accuracy <= result.clean_accuracy
    True
    """

    order: ClassVar[float | None] = None
    """The p of an Lp ball, for the bounds and the few attacks that need to know it."""
    is_continuous: ClassVar[bool] = False
    """Whether gradients find all that there is to find, unless the model masks them."""
    samples: ClassVar[int] = 5000
    """If they do not, the cascade also tries so many samples on each image that is left."""
    is_rugged: ClassVar[bool] = False
    """Whether even a smooth model has many local optima in it."""
    walks_boundary: ClassVar[bool] = False
    """Whether the cascade also approaches each image from outside."""
    more_gaits: ClassVar[tuple[Gait, ...]] = ()

    @abstractmethod
    def sample(self, x: Tensor, eps: Eps, generator: ImageGenerator) -> Tensor:
        """Returns a random allowed image for each of `x`."""

    @abstractmethod
    def project(self, x_adv: Tensor, x: Tensor, eps: Eps) -> Tensor:
        """Returns the allowed image that is nearest to `x_adv`."""

    def step(self, point: Tensor, gradient: Tensor, length: Eps, x: Tensor, eps: Eps) -> Tensor:
        """Returns an allowed image uphill from `point`. A step of the length `eps` may go all the way.

        By default, each pixel moves by `length / eps`, and the result is projected.
        """
        return self.project(point + length / (eps + TINY) * gradient.sign(), x, eps)

    def allows(self, x_adv: Tensor, x: Tensor, eps: float) -> Tensor:
        """Says whether each image is allowed. By default, it must be clean or its own projection."""
        is_clean = (x_adv == x).flatten(1).all(1)
        return is_clean | (largest(self.project(x_adv, x, eps) - x_adv) <= 10 * PIXEL_TOLERANCE)

    def check(self, eps: float) -> None:  # noqa: B027 - most threats take any budget
        """Raises `InputError` if `eps` makes no sense."""

    def size(self, delta: Tensor) -> Tensor:
        """Returns the size of each perturbation. By default, that is the largest change of a pixel."""
        return largest(delta)

    def steepest(self, gradient: Tensor) -> Tensor:
        """Returns the step of size 1 that gains most along a finite `gradient`."""
        return gradient.sign()

    def is_large(self, eps: float) -> bool:
        """Says whether a network could learn to tell a training attack's images from others."""
        return False

    def unclipped(self, x: Tensor, eps: Eps, generator: ImageGenerator) -> Tensor:
        """Returns a sample that may lie outside the pixel range."""
        return self.sample(x, eps, generator)

    def climb(self, climb: Climb) -> Tensor:
        """Takes one of the cascade's gradient climbs, and returns where it ends."""
        steps, momentum = climb.steps, climb.gait.momentum
        return ascend(
            climb.loss, climb.x, climb.start, climb.threat, steps=steps, step=climb.length, momentum=momentum
        )

    def first_guess(self, x: Tensor, threat: ThreatModel, generator: ImageGenerator) -> Tensor:
        """Returns where Square starts."""
        return threat.sample(x, generator)

    def propose(self, x: Tensor, current: Tensor, threat: ThreatModel, side: int, draw: Tensor) -> Tensor:
        """Returns what Square tries after `current`. `draw` has 5 uniform numbers, and 1 a channel."""
        high, low = (draw[:, :2] * 2**23).long().unbind(1)
        return threat.sample(x, ImageGenerator(0, high * 2**23 + low))


def largest(delta: Tensor) -> Tensor:
    return delta.flatten(1).abs().amax(1)


def signs(uniform: Tensor) -> Tensor:
    return (uniform - 0.5).sign()


def window(x: Tensor, side: int, draw: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's and column's place in a random square: between 0 and 1 inside it."""
    down, across = (
        (torch.arange(size, device=x.device) + 0.5 - (corner[:, None] * (size - side + 1)).floor()) / side
        for size, corner in zip(x.shape[2:], draw.unbind(1), strict=True)
    )
    return down[:, None, :, None], across[:, None, None, :]


def inside(down: Tensor, across: Tensor) -> Tensor:
    return ((down - 0.5).abs() < 0.5) & ((across - 0.5).abs() < 0.5)
