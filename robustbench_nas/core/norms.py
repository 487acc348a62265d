"""The norms in which a perturbation is measured, one class each. Their methods take batches."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from robustbench_nas.attacks.randomness import ImageGenerator

PIXEL_TOLERANCE = 1e-6  # This is a few float32 roundings of a value in [0, 1].
_TINY = 1e-30
_SPARSE_FRACTION = 0.01
_BISECTIONS = 22
_FAR = 1e3


def per_image(values: Tensor, like: Tensor) -> Tensor:
    """One value per image, shaped to broadcast over the batch `like`."""
    return values.reshape(-1, *[1] * (like.dim() - 1))


def per_row(eps: float | Tensor) -> float | Tensor:
    """A budget, or one for each image, shaped to broadcast over flattened images."""
    return eps if isinstance(eps, int | float) else eps.view(-1, 1)


class Norm(Protocol):
    """A budget or a step's length is a number, or one for each image from `per_image`."""

    def size(self, delta: Tensor) -> Tensor:
        """The norm of each perturbation."""

    def steepest(self, gradient: Tensor) -> Tensor:
        """The step of norm 1 that gains most along a finite `gradient`, or zero where that is zero."""

    def step(self, point: Tensor, gradient: Tensor, length: float | Tensor) -> Tensor:
        """`point` moved by `length` to gain most along a finite `gradient`. It may leave the pixel range."""
        steepest = self.steepest(gradient)
        return (
            point.add(steepest, alpha=length)
            if isinstance(length, int | float)
            else point.addcmul(steepest, length)
        )

    def project(self, x_adv: Tensor, x: Tensor, eps: float | Tensor) -> Tensor:
        """The image nearest to `x_adv` that is in both the ball around `x` and the pixel range."""

    def sample(self, x: Tensor, generator: ImageGenerator) -> Tensor:
        """A random perturbation of norm at most 1 for each image."""

    def slack(self, eps: float) -> float:
        """How far rounding can take a projected image beyond `eps`."""


class LinfNorm(Norm):
    """The largest change of any pixel."""

    def size(self, delta: Tensor) -> Tensor:
        return delta.flatten(1).abs().amax(1)

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, x_adv: Tensor, x: Tensor, eps: float | Tensor) -> Tensor:
        return x_adv.clamp(x - eps, x + eps).clamp(0, 1)

    def sample(self, x: Tensor, generator: ImageGenerator) -> Tensor:
        """It is uniform in the ball."""
        return 2 * generator.uniform(*x.shape[1:]) - 1

    def slack(self, eps: float) -> float:
        return PIXEL_TOLERANCE


class L2Norm(Norm):
    """The Euclidean length of the change."""

    def size(self, delta: Tensor) -> Tensor:
        return delta.flatten(1).norm(dim=1)

    def steepest(self, gradient: Tensor) -> Tensor:
        # The gradient is scaled up first, because the squares of a saturated model's gradients underflow.
        scaled = gradient / per_image(gradient.flatten(1).abs().amax(1).clamp_min(_TINY), gradient)
        return scaled / per_image(self.size(scaled).clamp_min(_TINY), scaled)

    def project(self, x_adv: Tensor, x: Tensor, eps: float | Tensor) -> Tensor:
        delta, eps = x_adv - x, per_row(eps)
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


class L1Norm(Norm):
    """The sum of the changes of all pixels."""

    def size(self, delta: Tensor) -> Tensor:
        return delta.flatten(1).abs().sum(1)

    def steepest(self, gradient: Tensor) -> Tensor:
        """It spreads over the steepest 1% of pixels, since the steepest alone would stop at 0 or 1."""
        sizes = gradient.flatten(1).abs()
        least = sizes.topk(max(1, int(_SPARSE_FRACTION * sizes.shape[1]))).values[:, -1]
        sparse = gradient * (gradient.abs() >= per_image(least, gradient))
        return sparse / per_image(self.size(sparse).clamp_min(_TINY), sparse)

    def step(self, point: Tensor, gradient: Tensor, length: float | Tensor) -> Tensor:
        """The steepest pixels go to 0 or 1, one after another, until `length` is spent."""
        scaled = gradient / per_image(gradient.flatten(1).abs().amax(1).clamp_min(_TINY), gradient)
        return self.project(point + _FAR * scaled, point.clamp(0, 1), length)

    def project(self, x_adv: Tensor, x: Tensor, eps: float | Tensor) -> Tensor:
        """Every change shrinks by one amount, and stops at 0 or 1 (Croce and Hein 2021)."""
        delta, eps = x_adv - x, per_row(eps)
        wanted, room = delta.flatten(1).abs(), (x_adv.clamp(0, 1) - x).flatten(1).abs()
        low, gap = wanted.new_zeros(len(x), 1), wanted.detach().amax(1, keepdim=True)
        for _ in range(_BISECTIONS):
            gap = gap / 2
            spent = (wanted.detach() - (low + gap)).relu_().clamp_(max=room.detach()).sum(1, keepdim=True)
            low = low + gap * (spent > eps)
        # The amount lies just above `low`. A blend of the two results spends exactly eps.
        more, less = ((wanted - amount).relu().minimum(room) for amount in (low, low + 2 * gap))
        spare, extra = eps - less.sum(1, keepdim=True), (more - less).sum(1, keepdim=True)
        kept = less.lerp(more, (spare / extra.clamp_min(_TINY)).detach().clamp(0, 1))
        moved = (x + delta.sign() * kept.view_as(x)).clamp(0, 1)
        # Over a large image, roundings away from it would add up to more than the slack.
        found, start = moved.detach(), x.detach()
        return moved + (found.nextafter(start) - found) * ((found - start).abs() > kept.view_as(x))

    def sample(self, x: Tensor, generator: ImageGenerator) -> Tensor:
        """It is sparse, and its radius is uniform."""
        return self.steepest(generator.normal(*x.shape[1:])) * per_image(generator.uniform(), x)

    def slack(self, eps: float) -> float:
        return 2e-5 * (1 + eps)


NormName = Literal["linf", "l2", "l1"]
NORMS: dict[NormName, Norm] = {"linf": LinfNorm(), "l2": L2Norm(), "l1": L1Norm()}
