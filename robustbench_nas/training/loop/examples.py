"""Training images that know their rows in the dataset."""

from typing import NamedTuple

import torch
from torch import Tensor

from robustbench_nas.data.images import Images
from robustbench_nas.data.splits import held_out_rows


class Examples(NamedTuple):
    images: Images
    ids: Tensor
    """Each image's place in the training split."""
    rows: Tensor
    """For each place, its row in the dataset as it was given, before any test image was left out."""

    @classmethod
    def of(cls, images: Images) -> "Examples":
        return cls(images, torch.arange(len(images)), torch.arange(len(images)))

    @property
    def total(self) -> int:
        return len(self.rows)

    def subset(self, places: Tensor) -> "Examples":
        return Examples(self.images.subset(places), self.ids[places], self.rows)

    def hold_out(self, count: int, seed: int) -> tuple["Examples", Images]:
        """The examples that remain, in their old order, and `count` other images."""
        rest, held = held_out_rows(self.images.labels, count, seed)
        return self.subset(rest), self.images.subset(held)
