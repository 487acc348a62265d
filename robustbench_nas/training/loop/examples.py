"""Training images that know their rows in the dataset."""

from typing import NamedTuple

import torch
from torch import Tensor

from robustbench_nas.data.images import Images
from robustbench_nas.data.splits import held_out_rows


class Examples(NamedTuple):
    images: Images
    ids: Tensor
    """Each image's row in the dataset's training split."""
    total: int
    """How many rows that split has."""

    @classmethod
    def of(cls, images: Images) -> "Examples":
        return cls(images, torch.arange(len(images)), len(images))

    def subset(self, rows: Tensor) -> "Examples":
        return Examples(self.images.subset(rows), self.ids[rows], self.total)

    def hold_out(self, count: int, seed: int) -> tuple["Examples", Images]:
        """The examples that remain, in their old order, and `count` other images."""
        rest, held = held_out_rows(self.images.labels, count, seed)
        return self.subset(rest), self.images.subset(held)
