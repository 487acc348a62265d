"""Approaching an image along the decision boundary, from outside its ball.

A model can be flat throughout most of an L2 ball and still have a narrow way out of its class, which
ascent from inside never meets. Like DeepFool and FAB, this crosses the boundary first and then shrinks.
"""

import torch
from torch import Tensor

from robustbench_nas.attacks.ascent import loss_and_gradient
from robustbench_nas.attacks.best_iterate import BestIterate
from robustbench_nas.attacks.cascade.climbing import Climb
from robustbench_nas.core.per_image import per_image
from robustbench_nas.core.threat import ThreatModel

_OVERSHOOT = 2.0
_FIRST_SHRINK, _LAST_SHRINK = 0.3, 0.1
_NEWTON_ROUNDS = 4


def walk_boundary(climb: Climb) -> Tensor:
    """The nearest point found where the loss is positive, projected into the ball; else the start."""
    x, threat, steps = climb.x, climb.threat, climb.steps
    nearest, point = BestIterate(climb.start), climb.start
    for index in range(steps):
        value, gradient = loss_and_gradient(climb.free_loss, point)
        gradient, across = gradient.nan_to_num(), value > 0
        nearest.offer(point, torch.where(across, -threat.size(point - x), -torch.inf))
        shrink = _FIRST_SHRINK + (_LAST_SHRINK - _FIRST_SHRINK) * index / steps
        retreat = per_image(across * shrink, x) * (x - point)
        point, deficit = point + retreat, -(value + _dot(gradient, retreat))
        point = (point + _OVERSHOOT * _step_that_gains(deficit, point, gradient, threat)).clamp(0, 1)
    return threat.project(nearest.points, x)


def _step_that_gains(gain: Tensor, point: Tensor, gradient: Tensor, threat: ThreatModel) -> Tensor:
    """About the shortest step within the pixel range that raises a linear function by `gain`."""
    direction = threat.steepest(gradient)
    length, end = torch.zeros_like(gain), point
    for _ in range(_NEWTON_ROUNDS):
        can_move = torch.where(direction > 0, end < 1, end > 0)
        slope = _dot(gradient, direction * can_move).clamp_min(1e-20)
        length = (length + (gain - _dot(gradient, end - point)).clamp_min(0) / slope).nan_to_num()
        end = (point + per_image(length, point) * direction).clamp(0, 1)
    return end - point


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).flatten(1).sum(1)
