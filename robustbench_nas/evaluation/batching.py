"""How many images are held, and how many go through the model, at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar

import torch
from torch import Tensor, nn

from robustbench_nas.core.errors import InputError
from robustbench_nas.data.images import Images
from robustbench_nas.data.prefetch import prefetched
from robustbench_nas.runtime.memory import free_bytes, is_out_of_memory, kept_bytes
from robustbench_nas.runtime.seeding import seeded_globals

_POOL_IMAGES = 1000
_POOL_VALUES = 2**24  # That is 64 MB of pixels.
_CPU_BATCH_PIXELS = 100_000  # About this many stay in the cache.
_GPU_BATCH_PIXELS = 1_600_000
_FILLS_A_GPU = 256
_FRACTION_FOR_ACTIVATIONS = 0.4  # The rest is for their gradients and for cuDNN's work.

T = TypeVar("T")


def image_shape(images: Images) -> torch.Size:
    return images.batch(torch.arange(1), torch.device("cpu")).shape[1:]


def pools(count: int, shape: torch.Size) -> tuple[Tensor, ...]:
    """Cuts rows into equal groups by the data alone, since the cascade ranks images within a pool."""
    largest = max(1, min(_POOL_IMAGES, _POOL_VALUES // shape.numel()))
    return torch.arange(count).tensor_split(math.ceil(count / largest))


def pooled(
    images: Images, device: torch.device, span: range | None = None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yields each pool's rows, images and labels. Files are decoded while the pool before is at work."""
    groups = [
        rows for rows in pools(len(images), image_shape(images)) if span is None or int(rows[0]) in span
    ]
    for rows, x in zip(groups, prefetched(images, groups, device), strict=True):
        yield rows, x, images.labels[rows].to(device)


class BatchSize:
    """A batch size that halves whenever memory runs out."""

    def __init__(self, size: int | None, shape: torch.Size, device: torch.device) -> None:
        if size is not None and (not isinstance(size, int) or size < 1):
            raise InputError(f"The batch size must be a whole number of at least 1, not {size!r}.")
        pixels = _CPU_BATCH_PIXELS if device.type == "cpu" else _GPU_BATCH_PIXELS
        self.size = size or max(4, pixels // shape[1:].numel())

    def suit(self, model: nn.Module, x: Tensor) -> None:
        """Take the size that the free memory of a GPU allows. Without gradients, it stays as it is."""
        with suppress(Exception), seeded_globals(0, x.device):
            if needed := kept_bytes(model, x, (*model.parameters(), *model.buffers())):
                room = int(_FRACTION_FOR_ACTIVATIONS * free_bytes(x.device) / needed)
                self.size = max(1, min(room, max(self.size, _FILLS_A_GPU)))

    def fit(self, work: Callable[[int], T]) -> T:
        """Calls `work(size)`, and again with half the size for as long as it runs out of memory."""
        while True:
            try:
                return work(self.size)
            except (RuntimeError, MemoryError) as error:
                if self.size == 1 or not is_out_of_memory(error):
                    raise
            self.size //= 2
