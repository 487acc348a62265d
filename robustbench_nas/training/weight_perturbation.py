"""Adversarial weight perturbation (Wu, Xia and Wang 2020): take the gradient at worse weights nearby."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn


def layers_of(parameters: Sequence[nn.Parameter]) -> list[nn.Parameter]:
    return [weight for weight in parameters if weight.dim() > 1 and weight.requires_grad]


@contextmanager
def worsened(
    layers: Sequence[nn.Parameter], gradients: Sequence[Tensor | None], share: float
) -> Iterator[None]:
    """Each layer's weights move up its gradient by `share` of their norm, and then back."""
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
