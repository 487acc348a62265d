"""Random numbers that belong to an image, whatever batch or device it is on."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from robustbench_nas.core.values import derive_seed

# These are SplitMix64's constants, as signed integers because torch has no others. Products wrap around.
_GOLDEN, _FIRST, _SECOND = (
    value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
_FLOAT_BITS = 23


def _mix(bits: Tensor) -> Tensor:
    for shift, factor in ((30, _FIRST), (27, _SECOND)):
        bits = (bits >> shift).bitwise_and_(2 ** (64 - shift) - 1).bitwise_xor_(bits).mul_(factor)
    return bits


class ImageGenerator:
    """One counter-based stream per image. Each draw has the images as its first dimension.

    Attacks and defenses are handed one. An image gets the same numbers in any batch:

    >>> import torch
    >>> among_others = rb.ImageGenerator(0, torch.tensor([3, 7])).uniform(4)
    >>> alone = rb.ImageGenerator(0, torch.tensor([7])).uniform(4)
    >>> torch.equal(among_others[1], alone[0])
    True
    """

    def __init__(self, seed: int | Tensor, image_ids: Tensor) -> None:
        self.seed = seed
        self.image_ids = image_ids
        self._draws = 0

    def fork(self, *names: str | int, rows: Tensor | slice = slice(None)) -> ImageGenerator:
        """An independent generator called `names`, for the images at `rows`."""
        return ImageGenerator(self._derived(*names), self.image_ids[rows])

    def _derived(self, *names: str | int) -> int | Tensor:
        """A seed that is a tensor stays one, so that a recorded training step can take another."""
        if isinstance(self.seed, Tensor):
            return self.seed * _FIRST + derive_seed(0, *names)
        return derive_seed(self.seed, *names)

    def uniform(self, *shape: int) -> Tensor:
        """Values in the open interval (0, 1), of shape (images, *shape)."""
        self._draws += 1
        starts = _mix(self.image_ids * _GOLDEN + self._derived(self._draws))
        offsets = torch.arange(math.prod(shape), device=starts.device) * _GOLDEN
        bits = (
            _mix(starts[:, None] + offsets)
            .bitwise_right_shift_(64 - _FLOAT_BITS)
            .bitwise_and_(2**_FLOAT_BITS - 1)
        )
        return bits.float().add_(0.5).div_(2**_FLOAT_BITS).reshape(len(starts), *shape)

    def normal(self, *shape: int) -> Tensor:
        """Standard normal values of shape (images, *shape)."""
        return math.sqrt(2) * torch.erfinv(2 * self.uniform(*shape) - 1)
