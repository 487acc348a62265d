"""Where a training attack starts."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import ThreatModel

Start = Literal["authors", "uniform", "mixed", "grey", "patches"]
"""That of the defense's authors, or one of `STARTS`."""

_GREY_FRACTION = 0.7
_PATCH_SIDES = (2, 4)


def unclipped(x: Tensor, threat: ThreatModel, generator: ImageGenerator) -> Tensor:
    """A random point of the ball, which may lie outside the pixel range."""
    return threat.kind.unclipped(x, threat.eps, generator)


def mixed_start(x: Tensor, threat: ThreatModel, generator: ImageGenerator) -> Tensor:
    """Half of the images start unclipped, and half at a random corner of the ball.

    A few large steps from a clipped start give so few pixel values that a network can learn to beat those
    alone; the unclipped half varies them. And a network that thresholds its pixels has no gradient below the
    threshold, so only an attack that starts at a corner finds what lies above it.
    """
    corner = x + threat.eps * threat.steepest(generator.normal(*x.shape[1:]))
    at_a_corner = generator.uniform(1, 1, 1) < 0.5
    return torch.where(at_a_corner, corner.clamp(0, 1), unclipped(x, threat, generator))


def grey_start(x: Tensor, threat: ThreatModel, generator: ImageGenerator) -> Tensor:
    """Most images start as near to a noisy mid-grey as the ball allows, and the rest at `mixed_start`.

    There, every pixel that can cross a threshold between black and white has a gradient.
    """
    grey = _toward_grey(x, threat, generator)
    return torch.where(generator.uniform(1, 1, 1) < _GREY_FRACTION, grey, mixed_start(x, threat, generator))


def patches_start(x: Tensor, threat: ThreatModel, generator: ImageGenerator) -> Tensor:
    """Half of the images start with whole patches raised or lowered, a quarter grey and a quarter unclipped.

    A network learns to average out noise that changes from pixel to pixel, but patches pass through that.
    """
    starts = [x + threat.eps * threat.steepest(_smooth_noise(x, side, generator)) for side in _PATCH_SIDES]
    starts = [*(start.clamp(0, 1) for start in starts), _toward_grey(x, threat, generator)]
    stacked = torch.stack([*starts, unclipped(x, threat, generator)])
    chosen = (generator.uniform() * len(stacked)).long().clamp(max=len(stacked) - 1)
    return stacked[chosen, torch.arange(len(x), device=x.device)]


def _toward_grey(x: Tensor, threat: ThreatModel, generator: ImageGenerator) -> Tensor:
    return threat.project(0.3 + 0.4 * generator.uniform(*x.shape[1:]), x)


def _smooth_noise(x: Tensor, side: int, generator: ImageGenerator) -> Tensor:
    _, channels, height, width = x.shape
    coarse = generator.normal(channels, height // side + 2, width // side + 2)
    return functional.interpolate(coarse, scale_factor=side, mode="bilinear")[..., :height, :width]


def uniform_start(x: Tensor, threat: ThreatModel, generator: ImageGenerator) -> Tensor:
    return threat.sample(x, generator)


STARTS = {"uniform": uniform_start, "mixed": mixed_start, "grey": grey_start, "patches": patches_start}


def nudged(x: Tensor, threat: ThreatModel, generator: ImageGenerator) -> Tensor:
    """A start just off `x`, because at `x` itself a divergence from its prediction has no gradient."""
    return threat.project(x + 0.001 * generator.normal(*x.shape[1:]), x)
