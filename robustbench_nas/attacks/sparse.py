"""A second kind of step in L1, beside the norm's own, which sends a few pixels all the way to 0 or 1."""

import torch
from torch import Tensor

from robustbench_nas.core.per_image import per_image

_LARGEST_MOVE = 0.5


def spread_step(point: Tensor, gradient: Tensor, rate: float) -> Tensor:
    """Every pixel that can move does, in proportion to its gradient. Projecting makes that sparse.

    It settles better on smooth models, and worse on those that are flat around an image.
    """
    free = gradient.nan_to_num(0, 0, 0) * torch.where(gradient > 0, point < 1, point > 0)
    return point + rate * _LARGEST_MOVE * free / per_image(
        free.flatten(1).abs().amax(1).clamp_min(1e-30), free
    )
