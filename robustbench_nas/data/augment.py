"""Augmenting a whole batch at once, on its device, with random numbers that were drawn ahead."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """A random crop after padding, a flip of half the images, and a blank square."""

    pad: int
    flip: bool
    cutout: int
    reflect: bool = False

    def draw(self, count: int, height: int, width: int, generator: torch.Generator) -> Tensor:
        """Draws a row of whole numbers for each of `count` images, on the CPU."""
        choices = [2 * self.pad + 1] * 2 if self.pad else []
        choices += [2] if self.flip else []
        choices += [height, width] if self.cutout else []
        columns = [torch.randint(limit, (count, 1), generator=generator) for limit in choices]
        return torch.cat([torch.empty(count, 0, dtype=torch.int64), *columns], 1)

    def apply(self, x: Tensor, draws: Tensor) -> Tensor:
        """Augments a batch. `draws` has a row from `draw` for each image, and is on their device."""
        columns = iter(draws.unbind(1))
        if self.pad:
            x = _crop(x, self.pad, self.reflect, top=next(columns), left=next(columns))
        if self.flip:
            x = torch.where(next(columns).bool().view(-1, 1, 1, 1), x.flip(3), x)
        if self.cutout:
            top, left = (centre - self.cutout // 2 for centre in columns)
            x = x.masked_fill(in_boxes(x, top, top + self.cutout, left, left + self.cutout), 0)
        return x


def in_boxes(x: Tensor, top: Tensor, bottom: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Returns a one-channel mask of the pixels in each image's box. A box may overhang the edge."""
    rows, columns = _between(x.shape[2], top, bottom), _between(x.shape[3], left, right)
    return rows[:, None, :, None] & columns[:, None, None, :]


def _between(length: int, start: Tensor, stop: Tensor) -> Tensor:
    positions = torch.arange(length, device=start.device)
    return (positions >= start[:, None]) & (positions < stop[:, None])


def _crop(x: Tensor, pad: int, reflect: bool, *, top: Tensor, left: Tensor) -> Tensor:
    count, _, height, width = x.shape
    mode = "reflect" if reflect and pad < min(height, width) else "constant"
    windows = F.pad(x, [pad] * 4, mode).unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(count, device=x.device), :, top, left].contiguous()
