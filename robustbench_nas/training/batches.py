"""An epoch's batches. All that is random in them is drawn and copied to the device before the first step."""

import math
from collections.abc import Callable, Iterator, Sequence
from operator import getitem
from typing import NamedTuple

import torch
from torch import Tensor

from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.augment import Augmentation
from robustbench_nas.data.images import Images, TensorImages
from robustbench_nas.data.mixing import Mixing
from robustbench_nas.data.prefetch import prefetched
from robustbench_nas.data.reading.extra_images import ExtraImages
from robustbench_nas.data.splits import class_sizes
from robustbench_nas.training.settings import LoopSettings

_MOST_OVERSAMPLING = 50  # A class of a few images would otherwise take a large part of every batch.


class Batch(NamedTuple):
    x: Tensor
    y: Tensor
    """Labels, or a row of class probabilities for each image if images are mixed."""
    ids: Tensor
    """Which image each one is. Extra images are numbered after the dataset's own."""


class ExtraShare(NamedTuple):
    images: ExtraImages
    share: float


def even_batches(rows: Tensor, batch_size: int) -> tuple[Tensor, ...]:
    """Batches of nearly equal size. None is a lone image, which batch norm cannot take."""
    return rows.tensor_split(max(1, min(math.ceil(len(rows) / batch_size), len(rows) // 2)))


def equal_batches(rows: Tensor, batch_size: int) -> tuple[Tensor, ...]:
    """As many batches as `even_batches` gives, all of one size. The first few rows fill up the last."""
    count = len(even_batches(rows, batch_size))
    return torch.cat([rows, rows[: -len(rows) % count]]).tensor_split(count)


def on_device(parts: Sequence[Tensor], device: torch.device) -> tuple[Tensor, ...]:
    """It takes one copy, however many parts there are."""
    return torch.cat(tuple(parts)).to(device).split([len(part) for part in parts])


def pixel_batches(images: Images, batches: Sequence[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Images that are on the device are picked there. Others are decoded ahead and copied by the batch."""
    if isinstance(images, TensorImages):
        batches = on_device(batches, images.pixels.device)
    return prefetched(images, batches, device)


def first_images(images: Images) -> Tensor:
    """A few images, on the CPU."""
    return images.batch(torch.arange(min(len(images), 4)), "cpu")


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """Unlike torch's, it does not read the labels back to check them."""
    return (labels[:, None] == torch.arange(classes, device=labels.device)).float()


class BatchSource:
    def __init__(
        self,
        images: Images,
        settings: LoopSettings,
        *,
        classes: int,
        extra: ExtraShare | None,
        seed: int,
        device: torch.device,
    ) -> None:
        self.images, self.settings, self.extra = images.to(device), settings, extra
        self.classes, self.seed, self.device = classes, seed, device
        self._height, self._width = first_images(images).shape[2:]
        self._augmentation = Augmentation(
            pad=settings.pad,
            flip=settings.flip is True,
            cutout=settings.cutout,
            reflect=settings.pad_mode == "reflect",
        )
        self._mixing = Mixing(mixup=settings.mixup, cutmix=settings.cutmix)

    @property
    def sizes(self) -> list[int]:
        """Those of an epoch's batches."""
        return list(
            map(len, self._in_batches(torch.arange(self.settings.images_per_epoch(len(self.images)))))
        )

    def epoch(self, number: int, own: Callable[[int], range] = range) -> Iterator[Batch]:
        """Of each batch, the rows that `own` names for its size."""
        shuffler = torch.Generator().manual_seed(derive_seed(self.seed, "batches", number))
        rows = self._in_batches(self._order(shuffler))
        sizes = [len(batch) for batch in rows]
        # On the CPU, stored results depend on the order of these draws.
        draws = [
            self._augmentation.draw(count, self._height, self._width, shuffler)
            for count in (sizes if self.device.type == "cpu" else [sum(sizes)])
        ]
        by_batch: Sequence[Tensor] = torch.cat(draws).to(self.device).split(sizes)
        cuts = [slice(span.start, span.stop) for span in map(own, sizes)]
        # A process reads only its own images, unless other images are joined or mixed with them.
        if not (self.extra or self.settings.mixes_images):
            rows, by_batch = (tuple(map(getitem, parts, cuts)) for parts in (rows, by_batch))
            cuts = [slice(None)] * len(cuts)
        batches = self._with_extra(rows, self.extra, number) if self.extra else self._own(rows)
        augmented: Iterator[Batch] = (
            batch._replace(x=self._augmentation.apply(batch.x, drawn))
            for batch, drawn in zip(batches, by_batch, strict=True)
        )
        if self.settings.mixes_images:
            augmented = self._mixed(augmented, sizes, number)
        for batch, cut in zip(augmented, cuts, strict=True):
            yield Batch(*(column[cut] for column in batch))

    def _in_batches(self, rows: Tensor) -> tuple[Tensor, ...]:
        """A GPU needs one shape for its autotuner. Stored results of the CPU need these very batches."""
        return (even_batches if self.device.type == "cpu" else equal_batches)(rows, self.settings.batch_size)

    def _order(self, shuffler: torch.Generator) -> Tensor:
        count = self.settings.images_per_epoch(len(self.images))
        if not self.settings.balance:
            return torch.randperm(len(self.images), generator=shuffler)[:count]
        sizes = class_sizes(self.images.labels).double()
        chances = (sizes.max() / sizes).clamp(max=_MOST_OVERSAMPLING)
        return torch.multinomial(chances, count, replacement=True, generator=shuffler)

    def _own(self, rows: Sequence[Tensor]) -> Iterator[Batch]:
        labels = on_device([self.images.labels[batch] for batch in rows], self.device)
        return map(Batch, pixel_batches(self.images, rows, self.device), labels, on_device(rows, self.device))

    def _with_extra(self, rows: Sequence[Tensor], extra: ExtraShare, number: int) -> Iterator[Batch]:
        """Extra images, drawn with replacement, take the place of their share of each batch."""
        counts = [min(max(1, round(extra.share * len(batch))), len(batch) - 1) for batch in rows]
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "extra images", number))
        drawn = torch.randint(len(extra.images), (sum(counts),), generator=generator)
        own = self._own([batch[count:] for batch, count in zip(rows, counts, strict=True)])
        others = map(
            Batch,
            (extra.images.batch(batch, self.device) for batch in drawn.split(counts)),
            extra.images.labels_at(drawn).to(self.device).split(counts),
            (drawn + len(self.images)).to(self.device).split(counts),
        )
        return (Batch(*map(torch.cat, zip(*pair, strict=True))) for pair in zip(own, others, strict=True))

    def _mixed(self, batches: Iterator[Batch], sizes: list[int], number: int) -> Iterator[Batch]:
        seed = derive_seed(self.seed, "mixing", number)
        draws = self._mixing.draw(sum(sizes), self._height, self._width, seed).to(self.device)
        for batch, drawn in zip(batches, draws.split(sizes), strict=True):
            yield Batch(*self._mixing.apply(batch.x, one_hot(batch.y, self.classes), drawn), batch.ids)
