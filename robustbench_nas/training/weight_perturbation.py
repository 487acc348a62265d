"""Adversarial weight perturbation (Wu, Xia and Wang 2020): take the gradient at worse weights nearby."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn


@contextmanager
def worsened(parameters: Sequence[nn.Parameter], loss: Tensor, share: float) -> Iterator[None]:
    """Each layer's weights move up the gradient of `loss` by `share` of their norm, and then back."""
    layers = [weight for weight in parameters if weight.dim() > 1 and weight.requires_grad]
    gradients = torch.autograd.grad(loss, layers, allow_unused=True)
    moved = [
        (weight, up, weight.data) for weight, up in zip(layers, gradients, strict=True) if up is not None
    ]
    for weight, up, original in moved:
        weight.data = original + up * (share * original.norm() / up.norm().clamp_min(1e-20))
    try:
        yield
    finally:
        for weight, _, original in moved:
            weight.data = original
