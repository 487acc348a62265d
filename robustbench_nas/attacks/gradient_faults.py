"""Finding the images at which a model gives no usable gradient."""

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.ascent import loss_and_gradient
from robustbench_nas.attacks.losses import margin
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import ThreatModel

FAULTY_FRACTION = 0.1
"""Beyond this fraction of images, the fault is the model's, and not chance."""


def gradient_faults(
    model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
) -> tuple[Tensor, Tensor]:
    """Whether the gradient is zero, and whether it is not finite, at each image or a random point near it."""
    points = (x, threat.sample(x, generator))
    return faults_of([loss_and_gradient(lambda x_adv: margin(model(x_adv), y), point)[1] for point in points])


def faults_of(gradients: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Says for each image whether any of its `gradients` is zero, and whether any is not finite."""
    stacked = torch.stack(gradients, 1).flatten(2)
    return (stacked == 0).all(2).any(1), ~stacked.isfinite().all(2).all(1)
