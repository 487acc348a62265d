"""The norms in which a perturbation is measured, one class each. Their methods take batches."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from robustbench_nas.attacks.randomness import ImageGenerator

PIXEL_TOLERANCE = 1e-6  # This is a few float32 roundings of a value in [0, 1].
_TINY = 1e-30


def per_image(values: Tensor, like: Tensor) -> Tensor:
    """One value per image, shaped to broadcast over the batch `like`."""
    return values.reshape(-1, *[1] * (like.dim() - 1))


class Norm(Protocol):
    def size(self, delta: Tensor) -> Tensor:
        """The norm of each perturbation."""

    def steepest(self, gradient: Tensor) -> Tensor:
        """The step of norm 1 that gains most along a finite `gradient`, or zero where that is zero."""

    def project(self, x_adv: Tensor, x: Tensor, eps: float) -> Tensor:
        """The image nearest to `x_adv` that is in both the ball around `x` and the pixel range."""

    def sample(self, x: Tensor, generator: ImageGenerator) -> Tensor:
        """A random perturbation of norm at most 1 for each image."""

    def slack(self, eps: float) -> float:
        """How far rounding can take a projected image beyond `eps`."""


class LinfNorm:
    """The largest change of any pixel."""

    def size(self, delta: Tensor) -> Tensor:
        return delta.flatten(1).abs().amax(1)

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, x_adv: Tensor, x: Tensor, eps: float) -> Tensor:
        return x_adv.clamp(x - eps, x + eps).clamp(0, 1)

    def sample(self, x: Tensor, generator: ImageGenerator) -> Tensor:
        """It is uniform in the ball."""
        return 2 * generator.uniform(*x.shape[1:]) - 1

    def slack(self, eps: float) -> float:
        return PIXEL_TOLERANCE


class L2Norm:
    """The Euclidean length of the change."""

    def size(self, delta: Tensor) -> Tensor:
        return delta.flatten(1).norm(dim=1)

    def steepest(self, gradient: Tensor) -> Tensor:
        # The gradient is scaled up first, because the squares of a saturated model's gradients underflow.
        scaled = gradient / per_image(gradient.flatten(1).abs().amax(1).clamp_min(_TINY), gradient)
        return scaled / per_image(self.size(scaled).clamp_min(_TINY), scaled)

    def project(self, x_adv: Tensor, x: Tensor, eps: float) -> Tensor:
        delta = x_adv - x
        wanted, room = delta.flatten(1).square(), (x_adv.clamp(0, 1) - x).flatten(1).square()
        # Pixels that stop at 0 or 1 leave budget to the others. Newton's method finds the squared
        # shrink factor from below, so each round stays inside the ball.
        factor = (eps**2 / wanted.sum(1, keepdim=True).clamp_min(1e-12)).clamp(max=1)
        for _ in range(4):
            stopped = factor * wanted >= room
            spare = (eps**2 - (room * stopped).sum(1, keepdim=True)).clamp_min(0)
            moving = (wanted * ~stopped).sum(1, keepdim=True).clamp_min(1e-12)
            factor = (spare / moving).clamp(min=factor).clamp(max=1)
        return (x + delta * per_image(factor.clamp_min(_TINY).sqrt(), x)).clamp(0, 1)

    def sample(self, x: Tensor, generator: ImageGenerator) -> Tensor:
        """Its direction and its radius are each uniform."""
        return self.steepest(generator.normal(*x.shape[1:])) * per_image(generator.uniform(), x)

    def slack(self, eps: float) -> float:
        return 1e-5 * (1 + eps)


NormName = Literal["linf", "l2"]
NORMS: dict[NormName, Norm] = {"linf": LinfNorm(), "l2": L2Norm()}
