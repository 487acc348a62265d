"""The projected gradient loop that attacks and defenses share."""

from collections.abc import Callable

import torch
from torch import Tensor

from robustbench_nas.core.per_image import per_image
from robustbench_nas.core.threat import ThreatModel

Loss = Callable[[Tensor], Tensor]
"""From a batch of images to one loss for each."""


def loss_and_gradient(loss: Loss, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's loss and its gradient. No weight gets a gradient."""
    point = x.detach().requires_grad_()
    with torch.enable_grad():
        values = loss(point)
        (gradient,) = torch.autograd.grad(values.sum(), point)
    return values.detach(), gradient


def stepped(point: Tensor, gradient: Tensor, length: float | Tensor, threat: ThreatModel) -> Tensor:
    """`point` moved by `length` to gain most along `gradient`. It may leave the ball and the pixel range."""
    return threat.ball.moved(point, gradient.nan_to_num(), length)


def ascend(
    loss: Loss,
    x: Tensor,
    start: Tensor,
    threat: ThreatModel,
    *,
    steps: int,
    step: float | Callable[[int], float],
    momentum: float = 0.0,
) -> Tensor:
    """Raise `loss` from `start`, within the ball around `x`, and return the last iterate.

    `step` is a size, or gives the size of each step from its index. `momentum` is the decay of a
    running sum of L1-normalised gradients, as in MI-FGSM. Nothing here waits for the device.
    """
    x, x_adv = x.detach(), start.detach()
    velocity = None
    for index in range(steps):
        _, direction = loss_and_gradient(loss, x_adv)
        if momentum:
            direction = _unit_sum(direction)
            velocity = direction = direction if velocity is None else direction.add(velocity, alpha=momentum)
        size = step(index) if callable(step) else step
        x_adv = threat.step(x_adv, direction, size, x)
    return x_adv


def _unit_sum(gradient: Tensor) -> Tensor:
    gradient = gradient.nan_to_num()
    total = gradient.abs().flatten(1).sum(1).clamp_min(torch.finfo(gradient.dtype).tiny)
    return gradient / per_image(total, gradient)
