"""What the threats have in common that let a few pixels take any colour."""

from abc import abstractmethod

import torch
from torch import Tensor

from robustbench_nas.attacks.ascent import Loss, loss_and_gradient
from robustbench_nas.attacks.cascade.climbing import Climb
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.per_image import per_image
from robustbench_nas.core.threat import PIXEL_TOLERANCE, ThreatModel
from robustbench_nas.threats.base import TINY, Eps, Threat

_SHORT = 3


class Sparse(Threat):
    """A subclass says which sets of pixels may change. Masks and gains have one channel."""

    samples = 0  # Its climbs have a random search of their own.

    @abstractmethod
    def best_pixels(self, gains: Tensor, eps: Eps) -> Tensor:
        """Returns the mask of the allowed set with the largest sum of `gains`. `eps` is rounded down."""

    @abstractmethod
    def search(self, climb: Climb) -> Tensor:
        """Takes a long climb, for which it may spend several passes on each step."""

    def climb(self, climb: Climb) -> Tensor:
        return self.search(climb) if climb.steps > _SHORT else super().climb(climb)

    def check(self, eps: float) -> None:
        if eps != int(eps):
            raise InputError(f"In this threat, eps counts pixels, so it is a whole number and not {eps:g}.")

    def allows(self, x_adv: Tensor, x: Tensor, eps: float) -> Tensor:
        return self.size(x_adv - x) <= eps

    def project(self, x_adv: Tensor, x: Tensor, eps: Eps) -> Tensor:
        clipped = x_adv.clamp(0, 1)
        nearer = gain(clipped - x, 2 * x_adv - clipped - x)
        return torch.where(self.best_pixels(nearer, eps), clipped, x)

    def sample(self, x: Tensor, eps: Eps, generator: ImageGenerator) -> Tensor:
        where = self.best_pixels(generator.uniform(1, *x.shape[2:]), eps)
        return torch.where(where, generator.uniform(*x.shape[1:]), x)

    def step(self, point: Tensor, gradient: Tensor, length: Eps, x: Tensor, eps: Eps) -> Tensor:
        """Other pixels take over, at their best colours, if they promise enough. Short steps ask more."""
        rate, is_held = length / (eps + TINY), changed(point - x)
        rate = rate.clamp(max=1) if isinstance(rate, Tensor) else min(rate, 1)
        colours = torch.where(is_held, (point + rate * gradient.sign()).clamp(0, 1), corner(gradient, x))
        # A pixel that has overshot its best colour is still worth keeping.
        gains = gain(gradient.abs(), (colours - x).abs())
        return torch.where(self.best_pixels(torch.where(is_held, gains, rate**2 * gains), eps), colours, x)

    def first_guess(self, x: Tensor, threat: ThreatModel, generator: ImageGenerator) -> Tensor:
        sample = threat.sample(x, generator)
        return torch.where(changed(sample - x), sample.round(), x)


def direction(loss: Loss, point: Tensor) -> Tensor:
    """Returns the gradient at the length 1, so that those of several points can be averaged."""
    gradient = loss_and_gradient(loss, point)[1].nan_to_num(0, 0, 0)
    return gradient / per_image(gradient.flatten(1).norm(dim=1).clamp_min(TINY), point)


def changed(delta: Tensor) -> Tensor:
    return ~(delta.abs().amax(1, keepdim=True) <= PIXEL_TOLERANCE)


def gain(gradient: Tensor, delta: Tensor) -> Tensor:
    return (gradient * delta).sum(1, keepdim=True)


def corner(gradient: Tensor, x: Tensor) -> Tensor:
    """Returns each pixel's best colour for a linear function."""
    return (x + gradient.sign()).clamp(0, 1)
