"""Adversarial weight perturbation (Wu, Xia and Wang 2020): take the gradient at worse weights nearby."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn


@contextmanager
def worsened(weights: Sequence[nn.Parameter], fraction: float) -> Iterator[None]:
    """Each layer's weights move up their `grad` by `fraction` of their norm, and then back."""
    moved = [(one.detach(), one.detach().clone(), one.grad) for one in weights if one.dim() > 1]
    for weight, original, up in moved:
        if up is not None:
            weight.addcmul_(up, fraction * original.norm() / up.norm().clamp_min(1e-20))
    try:
        yield
    finally:
        for weight, original, _ in moved:
            weight.copy_(original)
