"""What a training's defaults need to know of its images."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from robustbench_nas.data.images import Images

UNEQUAL = 1.5
"""Classes count as unequal if the largest has over so many times the images of the smallest."""
_CLASSES, _IMAGES_A_CLASS, _FEWEST_FOR_A_CLASS = 64, 100, 20
_MOST_SIDE, _SIDE, _GRID = 64, 32, 4
_READ_AT_A_TIME = 16
_TELLS_APART, _PLAINLY_APART = 0.6, 0.85


@dataclass(frozen=True)
class DataTraits:
    images: int
    side: int
    """The length of the shorter side."""
    imbalance: float
    """The size of the largest class over that of the smallest."""
    is_symmetric: bool
    """Whether a mirrored image could be one of the dataset's, with the same label."""


def data_traits(images: Images) -> DataTraits:
    labels, sizes = images.labels.unique(return_counts=True)
    some = labels[:: -(-len(labels) // _CLASSES)]
    by_class = [_told_from_mirrored(images, (images.labels == label).nonzero()[:, 0]) for label in some]
    told_apart = torch.cat(by_class)
    # A mirrored digit does more harm than a missing flip. So few images must be the more convincing, and one
    # class with a plain direction, such as a sign's, is enough.
    has_direction = any(
        len(told) >= _FEWEST_FOR_A_CLASS and told.mean() >= _PLAINLY_APART for told in by_class
    )
    return DataTraits(
        images=len(images),
        side=min(images.batch(torch.arange(1), "cpu").shape[2:]),
        imbalance=float(sizes.max() / sizes.min()),
        is_symmetric=not has_direction
        and bool(told_apart.mean() + 0.6 / len(told_apart) ** 0.5 < _TELLS_APART),
    )


def _told_from_mirrored(images: Images, rows: Tensor) -> Tensor:
    """Gives 1 for each image that the others of its class can tell from its mirror image.

    That is a toss-up for photographs, and nearly certain for digits and letters.
    """
    rows = rows[:: -(-len(rows) // _IMAGES_A_CLASS)]
    grey = torch.cat(
        [_content(images.batch(part, "cpu").mean(1, keepdim=True)) for part in rows.split(_READ_AT_A_TIME)]
    )
    leanings = F.normalize(_edges(grey) - _edges(grey.flip(3)))
    return ((leanings * (leanings.sum(0) - leanings)).sum(1) > 0).float()


def _content(grey: Tensor) -> Tensor:
    """Cuts out what differs from each image's background, at one size. A photograph stays whole."""
    grey = F.adaptive_avg_pool2d(grey, (min(grey.shape[2], _MOST_SIDE), min(grey.shape[3], _MOST_SIDE)))
    ink = (grey[:, 0] - grey.flatten(1).median(1).values[:, None, None]).abs() + 1e-6
    frames = torch.zeros(len(grey), 2, 3)
    for axis, profile in enumerate((ink.sum(1), ink.sum(2))):
        places = (2 * torch.arange(profile.shape[1]) + 1) / profile.shape[1] - 1
        fractions = profile / profile.sum(1, keepdim=True)
        frames[:, axis, 2] = centre = fractions @ places
        frames[:, axis, axis] = 2 * (fractions * (places - centre[:, None]).square()).sum(1).sqrt()
    grid = F.affine_grid(frames, [len(grey), 1, _SIDE, _SIDE], align_corners=False)
    return F.grid_sample(grey, grid, padding_mode="border", align_corners=False)


def _edges(grey: Tensor) -> Tensor:
    """Measures the edges of four directions in each region. Dark on light counts as light on dark."""
    across = (grey[..., 1:] - grey[..., :-1]).unfold(2, 2, 1).mean(-1)
    down = (grey[:, :, 1:] - grey[:, :, :-1]).unfold(3, 2, 1).mean(-1)
    strengths = torch.cat([across, down, (across + down) / 2**0.5, (across - down) / 2**0.5], 1).abs()
    return F.adaptive_avg_pool2d(strengths, _GRID).flatten(1)
