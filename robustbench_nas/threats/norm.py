"""What the Lp balls have in common."""

from abc import abstractmethod
from typing import ClassVar

from torch import Tensor

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.per_image import per_image
from robustbench_nas.threats.base import Eps, Threat


class Norm(Threat):
    """A budget or a step's length is a number, or one for each image from `per_image`."""

    is_continuous = True
    usual_change: ClassVar[float]
    """About how far each pixel moves under a budget that is typical of this norm."""

    @abstractmethod
    def slack(self, eps: float) -> float:
        """Returns how far rounding can take a projected image beyond `eps`."""

    def moved(self, point: Tensor, gradient: Tensor, length: Eps) -> Tensor:
        """Moves `point` by `length` to gain most along a finite `gradient`. It may leave the pixel range."""
        steepest = self.steepest(gradient)
        if isinstance(length, int | float):
            return point.add(steepest, alpha=length)
        return point.addcmul(steepest, length)

    def step(self, point: Tensor, gradient: Tensor, length: Eps, x: Tensor, eps: Eps) -> Tensor:
        return self.project(self.moved(point, gradient, length), x, eps)

    def unclipped(self, x: Tensor, eps: Eps, generator: ImageGenerator) -> Tensor:
        """Its direction is random, and its radius is uniform."""
        return x + eps * (self.steepest(generator.normal(*x.shape[1:])) * per_image(generator.uniform(), x))

    def sample(self, x: Tensor, eps: Eps, generator: ImageGenerator) -> Tensor:
        return self.unclipped(x, eps, generator).clamp(0, 1)

    def allows(self, x_adv: Tensor, x: Tensor, eps: float) -> Tensor:
        return self.size(x_adv - x) <= eps + self.slack(eps)
