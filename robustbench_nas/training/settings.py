"""Training settings. The defaults are the paper's for MNIST."""

import math
from typing import Annotated, Literal

from pydantic import Field

from robustbench_nas.core.values import KEYED_IF_SET, Count, Frozen, NonNegative, Positive, Share, Whole

_ONE_CYCLE_PEAK = 0.3


class LoopSettings(Frozen):
    """What search and final training have in common."""

    optimizer: Literal["sgd", "adam"] = "sgd"
    schedule: Literal["cosine", "one-cycle"] = "cosine"
    lr: Positive = 0.025
    momentum: Annotated[Share, Field(lt=1)] = 0.9
    weight_decay: NonNegative = 3e-4
    clip: NonNegative = 5.0
    """The largest gradient norm; 0 turns clipping off."""
    batch_size: Annotated[int, Field(ge=2)] = 96
    epoch_images: Annotated[int, Field(ge=2)] | None = None
    """Train each epoch on a fresh sample of this size. None takes every image."""
    held_out: Annotated[int, Field(ge=2)] | None = None
    eps_warmup: Share = 0.0
    """The share of training over which eps rises from zero."""
    pad: Whole = 0
    flip: bool = False
    cutout: Whole = 0
    awp: Annotated[Share, KEYED_IF_SET] = 0.0
    """How far adversarial weight perturbation moves each layer, as a share of its norm."""
    precision: Literal["fp32", "bf16"] = "fp32"
    fused: bool = False
    """Whether to use the fused optimiser on CUDA."""

    def learning_rate(self, done: float) -> float:
        """The rate once the share `done` of all steps has passed."""
        if self.schedule == "cosine":
            return self.lr * (1 + math.cos(math.pi * done)) / 2
        return self.lr * min(done / _ONE_CYCLE_PEAK, (1 - done) / (1 - _ONE_CYCLE_PEAK))

    def eps_share(self, done: float) -> float:
        return min(1.0, done / self.eps_warmup) if self.eps_warmup else 1.0

    def images_per_epoch(self, available: int) -> int:
        return min(self.epoch_images or available, available)


class TrainSettings(LoopSettings):
    epochs: Count = 200
    check_steps: Count = 10
    """PGD steps of the held-out check after each epoch."""
    keep: Literal["best", "last"] = "best"
    average: Annotated[Share, Field(lt=1), KEYED_IF_SET] = 0.0
    """The decay, at each step, of a moving average of the weights. It is what gets checked and kept."""
    compile: bool = False

    def held_out_images(self, available: int) -> int:
        return self.held_out or max(2, min(1000, available // 10))
