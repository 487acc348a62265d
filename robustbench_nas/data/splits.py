"""Choosing images so that every class keeps its fraction."""

import torch
from torch import Tensor

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.images import Images


def held_out_rows(labels: Tensor, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Returns the rows that remain, in their old order, and `count` others.

    Every class has its fraction of those, and of any first part of them.
    """
    if not 0 <= count < len(labels):
        raise InputError(f"Cannot hold out {count} of {len(labels)} images and leave some. Hold out fewer.")
    generator = torch.Generator().manual_seed(derive_seed(seed, "hold out"))
    shuffled = torch.randperm(len(labels), generator=generator)
    order = shuffled[interleaved(labels[shuffled])]
    return order[count:].sort().values, order[:count]


def hold_out(images: Images, count: int, seed: int) -> tuple[Images, Images]:
    rest, held = held_out_rows(images.labels, count, seed)
    return images.subset(rest), images.subset(held)


def interleaved(labels: Tensor) -> Tensor:
    """Orders the rows so that each class is spread evenly, and keeps the order within it."""
    return ((_rank_in_class(labels).double() + 0.5) / class_sizes(labels)).argsort(stable=True)


def in_turns(labels: Tensor) -> Tensor:
    """Orders the rows so that the classes take turns, and a first part has as many of each."""
    return _rank_in_class(labels).argsort(stable=True)


def class_sizes(labels: Tensor) -> Tensor:
    """Returns the size of each row's class."""
    return labels.bincount()[labels]


def _rank_in_class(labels: Tensor) -> Tensor:
    sizes = labels.bincount()
    return labels.argsort(stable=True).argsort() - (sizes.cumsum(0) - sizes)[labels]
