"""Comparing a model with its copy in another format."""

from collections.abc import Sequence

import torch
from torch import Tensor

TOLERANCE = 1e-4


def trial_images(count: int, shape: Sequence[int], seed: int) -> Tensor:
    """Noise in [0, 1]. Some images are dark and some light, so that they meet other activations."""
    generator = torch.Generator().manual_seed(seed)
    gamma = torch.randn(count, *[1] * len(shape), generator=generator).clamp(-2, 2).exp()
    return torch.rand(count, *shape, generator=generator) ** gamma


def same_logits(found: Tensor, wanted: Tensor) -> bool:
    """Whether two tables agree but for rounding. Infinities and NaNs must be in the same places.

    The scale is that of the two leading classes, since a class masked with -1e9 would hide any difference.
    """
    if found.shape != wanted.shape:
        return False
    found, wanted = found.double(), wanted.double()
    finite = wanted.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
    scale = finite.topk(min(2, wanted.shape[1])).values.nan_to_num(neginf=0).abs().max()
    return torch.allclose(found, wanted, TOLERANCE, TOLERANCE * float(scale), equal_nan=True)
