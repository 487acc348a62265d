"""Giving a model a batch of the size that it needs."""

import torch
from torch import Tensor


def filled(x: Tensor, size: int) -> Tensor:
    """A batch of `size` images, in which those of `x` repeat."""
    return x[torch.arange(size, device=x.device) % len(x)]
