"""Comparing a model with its copy in another format."""

from collections.abc import Sequence

import torch
from torch import Tensor

from robustbench_nas.models.outputs import outputs_differ

TOLERANCE = 2e-4


def trial_images(count: int, shape: Sequence[int], seed: int) -> Tensor:
    """Noise in [0, 1]. Some images are dark and some light, so that they meet other activations."""
    generator = torch.Generator().manual_seed(seed)
    gamma = torch.randn(count, *[1] * len(shape), generator=generator).clamp(-2, 2).exp()
    return torch.rand(count, *shape, generator=generator) ** gamma


def everyday_images(shape: Sequence[int]) -> Tensor:
    """Images in 8 bits, with what noise never has: equal neighbours, and pixels at 0 and 1."""
    noise = trial_images(6, shape, seed=0).flatten(1)
    is_ground = torch.arange(noise.shape[1]) // max(1, noise.shape[1] // 7) % 3 != 1
    images = [
        noise[0],
        (3 * noise[1]).round() / 3,
        (3 * noise[2] - 1).clamp(0, 1),
        noise[3].masked_fill(is_ground, 0),
        noise[4].masked_fill(is_ground, 1),
        *(torch.full_like(noise[5], shade) for shade in (0, 0.5, 1)),
    ]
    return ((255 * torch.stack(images)).round() / 255).view(-1, *shape)


def same_logits(found: Tensor, wanted: Tensor) -> bool:
    """Whether two tables agree but for rounding. Infinities and NaNs must be in the same places."""
    if found.shape != wanted.shape:
        return False
    found, wanted = found.double(), wanted.double()
    others = [torch.where(table.isfinite(), 0, table).nan_to_num(1) for table in (found, wanted)]
    return torch.equal(*others) and not outputs_differ(wanted, found, TOLERANCE)
