"""Augmenting a whole batch at once, on its device."""

import torch
from torch import Tensor
from torch.nn import functional as F


def augment(x: Tensor, generator: torch.Generator, *, pad: int, flip: bool, cutout: int) -> Tensor:
    """Crop at random after zero padding, flip half, and blank a square. `generator` is on the CPU."""
    if pad:
        x = _crop(x, generator, pad)
    if flip:
        x = torch.where(_draw(2, x, generator).bool().view(-1, 1, 1, 1), x.flip(3), x)
    if cutout:
        rows, columns = (_band(length, cutout, x, generator) for length in x.shape[2:])
        x = x.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0)
    return x


def _draw(choices: int, x: Tensor, generator: torch.Generator) -> Tensor:
    """A column of one whole number below `choices` for each image."""
    return torch.randint(choices, (len(x), 1), generator=generator).to(x.device)


def _crop(x: Tensor, generator: torch.Generator, pad: int) -> Tensor:
    count, _, height, width = x.shape
    windows = F.pad(x, [pad] * 4).unfold(2, height, 1).unfold(3, width, 1)
    top, left = (_draw(2 * pad + 1, x, generator)[:, 0] for _ in range(2))
    return windows[torch.arange(count, device=x.device), :, top, left].contiguous()


def _band(length: int, side: int, x: Tensor, generator: torch.Generator) -> Tensor:
    """For each image, which positions lie in a band around a random one. It may overhang the edge."""
    offset = torch.arange(length, device=x.device) - (_draw(length, x, generator) - side // 2)
    return (offset >= 0) & (offset < side)
