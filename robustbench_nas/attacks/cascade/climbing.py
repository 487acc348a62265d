"""What the cascade hands to a threat, which knows best how to climb within it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from robustbench_nas.attacks.ascent import Loss
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import ThreatModel


class Gait(NamedTuple):
    """How a climb steps."""

    stride: float = 1.0
    """It scales every step but the first."""
    momentum: float = 0.0
    spreads: bool = False
    """Whether a step in L1 moves every pixel."""


BOLD = Gait()


@dataclass(frozen=True)
class Climb:
    loss: Loss
    """It remembers the best point that it sees, so it may see only allowed images."""
    free_loss: Loss
    """The same loss, for any image."""
    x: Tensor
    start: Tensor
    threat: ThreatModel
    generator: ImageGenerator
    steps: int
    gait: Gait

    def length(self, index: int) -> float:
        """The first step crosses the ball, which in L-infinity solves a linear model."""
        stride = self.gait.stride if index else 1
        return self.threat.eps * (1 + math.cos(math.pi * index / self.steps)) * stride
