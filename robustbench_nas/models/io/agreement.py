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


def same_logits(found: Tensor, wanted: Tensor) -> bool:
    """Whether two tables agree but for rounding. Infinities and NaNs must be in the same places."""
    if found.shape != wanted.shape:
        return False
    found, wanted = found.double(), wanted.double()
    others = [torch.where(table.isfinite(), 0, table).nan_to_num(1) for table in (found, wanted)]
    return torch.equal(*others) and not outputs_differ(wanted, found, TOLERANCE)
