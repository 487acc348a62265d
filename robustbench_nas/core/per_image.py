"""Shaping one value for each image, so that it broadcasts over a batch."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def per_image(values: Tensor, like: Tensor) -> Tensor:
    """One value per image, shaped to broadcast over the batch `like`."""
    return values.reshape(-1, *[1] * (like.dim() - 1))


def per_row(eps: float | Tensor) -> float | Tensor:
    """A budget, or one for each image, shaped to broadcast over flattened images."""
    return eps if isinstance(eps, int | float) else eps.view(-1, 1)
