"""An epoch's batches. All that is random in them is drawn and copied to the device before the first step."""

import math
from collections.abc import Iterator, Sequence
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
from robustbench_nas.runtime.process_group import ProcessGroup
from robustbench_nas.training.loop.examples import Examples
from robustbench_nas.training.settings import LoopSettings, TrainSettings
from robustbench_nas.training.step.shards import Shard, shard_of

_MOST_OVERSAMPLING = 50  # A class of a few images would otherwise take a large part of every batch.


class Batch(NamedTuple):
    x: Tensor
    y: Tensor
    """Labels, or a row of class probabilities for each image if images are mixed."""
    ids: Tensor
    """Each image's row in the dataset. Extra images are numbered after the dataset's own."""


def even_batches(rows: Tensor, batch_size: int) -> tuple[Tensor, ...]:
    """Batches whose sizes differ by one at most. None is a lone image, which batch norm cannot take."""
    return rows.tensor_split(max(1, min(math.ceil(len(rows) / batch_size), len(rows) // 2)))


def on_device(parts: Sequence[Tensor], device: torch.device) -> tuple[Tensor, ...]:
    """Move the parts in one copy, however many there are."""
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
        examples: Examples,
        extra_images: ExtraImages | None,
        settings: LoopSettings,
        *,
        classes: int,
        seed: int,
        device: torch.device,
    ) -> None:
        self._examples, self._images, self._extra = examples, examples.images.to(device), extra_images
        self._settings, self._classes, self._seed, self._device = settings, classes, seed, device
        # Classes are balanced by drawing with replacement, so the held-out images need not shorten an epoch.
        self.images = settings.images_per_epoch(examples.total if settings.balance else len(examples.ids))
        """How many images an epoch has."""
        self.steps = len(even_batches(torch.arange(self.images), settings.batch_size))
        self._height, self._width = first_images(examples.images).shape[2:]
        self._augmentation = Augmentation(
            pad=settings.pad,
            flip=settings.flip is True,
            cutout=settings.cutout,
            reflect=settings.pad_mode == "reflect",
        )
        self._mixing = Mixing(mixup=settings.mixup, cutmix=settings.cutmix)

    def generator(self, name: str, epoch: int) -> torch.Generator:
        return torch.Generator().manual_seed(derive_seed(self._seed, name, epoch))

    def epoch(
        self, number: int, parts: int = 1, group: ProcessGroup | None = None, *, per_example: bool = False
    ) -> Iterator[tuple[Batch, Shard]]:
        """This process's rows of each batch.

        A step keeps its shapes, so the first few images fill up the last batch. They do not for a defense
        with state `per_example`, which sees each draw once, and gets an example's copies in one micro-batch.
        """
        settings, shuffler = self._settings, self.generator("batches", number)
        order = self._order(shuffler)
        rows = torch.cat([order, order[: 0 if per_example else -len(order) % self.steps]]).tensor_split(
            self.steps
        )
        if self._extra:
            rows = self._with_extra(rows, number)
        if per_example:  # Extra images stay behind the dataset's own.
            rows = tuple(batch.sort().values for batch in rows)
        sizes = [len(batch) for batch in rows]
        shards = [
            shard_of(len(one), parts, group or ProcessGroup(), one if per_example else None) for one in rows
        ]
        # A process reads only its own images, unless others are mixed into them.
        read = [slice(None) if settings.mixes_images else shard.rows for shard in shards]
        draws = self._augmentation.draw(sum(sizes), self._height, self._width, shuffler).to(self._device)
        batches: Iterator[Batch] = (
            batch._replace(x=self._augmentation.apply(batch.x, drawn[own]))
            for batch, drawn, own in zip(
                self._loaded([batch[own] for batch, own in zip(rows, read, strict=True)]),
                draws.split(sizes),
                read,
                strict=True,
            )
        )
        return zip(
            self._mixed(batches, shards, number) if settings.mixes_images else batches, shards, strict=True
        )

    def _order(self, shuffler: torch.Generator) -> Tensor:
        if not self._settings.balance:
            return torch.randperm(len(self._images), generator=shuffler)[: self.images]
        sizes = class_sizes(self._images.labels).double()
        chances = (sizes.max() / sizes).clamp(max=_MOST_OVERSAMPLING)
        return torch.multinomial(chances, self.images, replacement=True, generator=shuffler)

    def _with_extra(self, rows: Sequence[Tensor], number: int) -> tuple[Tensor, ...]:
        """Extra images, drawn with replacement and numbered after the others, take a part of each batch."""
        settings = self._settings
        assert self._extra and isinstance(settings, TrainSettings)
        counts = [min(max(1, round(settings.extra_share * len(batch))), len(batch) - 1) for batch in rows]
        drawn = torch.randint(
            len(self._extra), (sum(counts),), generator=self.generator("extra images", number)
        )
        others = (drawn + len(self._images)).split(counts)
        return tuple(torch.cat([batch[len(more) :], more]) for batch, more in zip(rows, others, strict=True))

    def _loaded(self, rows: Sequence[Tensor]) -> Iterator[Batch]:
        images, extra, device, every = self._images, self._extra, self._device, torch.cat(tuple(rows))
        is_own, own = every < len(images), every.clamp(max=len(images) - 1)
        labels = images.labels[own]
        ids = torch.where(is_own, self._examples.ids[own], every - len(images) + self._examples.total)
        pixels = pixel_batches(images, [batch[batch < len(images)] for batch in rows], device)
        if extra:
            labels[~is_own] = extra.labels_at(every[~is_own] - len(images))
            more = (extra.batch(batch[batch >= len(images)] - len(images), device) for batch in rows)
            pixels = map(torch.cat, zip(pixels, more, strict=True))
        sizes = [len(batch) for batch in rows]
        return map(Batch, pixels, labels.to(device).split(sizes), ids.to(device).split(sizes))

    def _mixed(self, batches: Iterator[Batch], shards: list[Shard], number: int) -> Iterator[Batch]:
        sizes, seed = [shard.size for shard in shards], derive_seed(self._seed, "mixing", number)
        draws = self._mixing.draw(sum(sizes), self._height, self._width, seed).to(self._device)
        for batch, drawn, shard in zip(batches, draws.split(sizes), shards, strict=True):
            mixed = *self._mixing.apply(batch.x, one_hot(batch.y, self._classes), drawn), batch.ids
            yield Batch(*(column[shard.rows] for column in mixed))
