"""Choosing images so that every class keeps its share."""

import torch
from torch import Tensor

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.images import Images


def hold_out(images: Images, count: int, seed: int) -> tuple[Images, Images]:
    """The images that remain, in their old order, and `count` others.

    Every class has its share of those, and of any first part of them.
    """
    if not 0 <= count < len(images):
        raise InputError(f"Cannot hold out {count} of {len(images)} images and leave some. Hold out fewer.")
    generator = torch.Generator().manual_seed(derive_seed(seed, "hold out"))
    shuffled = torch.randperm(len(images), generator=generator)
    order = shuffled[interleaved(images.labels[shuffled])]
    return images.subset(order[count:].sort().values), images.subset(order[:count])


def interleaved(labels: Tensor) -> Tensor:
    """An order of the rows that spreads each class evenly, and keeps the order within it."""
    by_class = labels.argsort(stable=True)
    _, sizes = labels.unique(return_counts=True)
    rank = torch.arange(len(labels)) - (sizes.cumsum(0) - sizes).repeat_interleave(sizes)
    position = torch.empty(len(labels), dtype=torch.float64)
    position[by_class] = (rank.double() + 0.5) / sizes.repeat_interleave(sizes)
    return position.argsort(stable=True)
