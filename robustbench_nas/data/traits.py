"""What a training's defaults need to know of its images."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from robustbench_nas.data.images import Images

_CLASSES, _IMAGES_A_CLASS, _SIDE, _GRID = 12, 100, 32, 4
_READ_AT_A_TIME = 16
_TELLS_APART = 0.6


@dataclass(frozen=True)
class DataTraits:
    images: int
    side: int
    """The shorter one."""
    imbalance: float
    """The size of the largest class over that of the smallest."""
    is_symmetric: bool
    """Whether a mirrored image could be one of the dataset's, with the same label."""


def data_traits(images: Images) -> DataTraits:
    labels, sizes = images.labels.unique(return_counts=True)
    largest = labels[sizes.argsort(descending=True, stable=True)[:_CLASSES]]
    told_apart = torch.cat(
        [_told_from_mirrored(images, (images.labels == label).nonzero()[:, 0]) for label in largest]
    )
    return DataTraits(
        images=len(images),
        side=min(images.batch(torch.arange(1), "cpu").shape[2:]),
        imbalance=float(sizes.max() / sizes.min()),
        # A mirrored digit does more harm than a missing flip, so few images must be the more convincing.
        is_symmetric=bool(told_apart.float().mean() + 0.6 / len(told_apart) ** 0.5 < _TELLS_APART),
    )


def _told_from_mirrored(images: Images, rows: Tensor) -> Tensor:
    """For some images of a class: whether the others show which of it and its mirror image is the real one.

    That is a toss-up for photographs, and nearly certain for digits and letters.
    """
    rows = rows[:: -(-len(rows) // _IMAGES_A_CLASS)]
    batches = (images.batch(part, "cpu").mean(1, keepdim=True) for part in rows.split(_READ_AT_A_TIME))
    grey = torch.cat([F.adaptive_avg_pool2d(batch, min(_SIDE, *batch.shape[2:])) for batch in batches])
    leanings = F.normalize(_edges(grey) - _edges(grey.flip(3)))
    return (leanings * (leanings.sum(0) - leanings)).sum(1) > 0


def _edges(grey: Tensor) -> Tensor:
    """How strong the edges of four directions are in each region. Dark on light counts as light on dark."""
    grey = F.pad(grey, [0, max(0, 2 - grey.shape[3]), 0, max(0, 2 - grey.shape[2])])
    across = (grey[..., 1:] - grey[..., :-1]).unfold(2, 2, 1).mean(-1)
    down = (grey[:, :, 1:] - grey[:, :, :-1]).unfold(3, 2, 1).mean(-1)
    strengths = torch.cat([across, down, (across + down) / 2**0.5, (across - down) / 2**0.5], 1).abs()
    return F.adaptive_avg_pool2d(strengths, _GRID).flatten(1)
