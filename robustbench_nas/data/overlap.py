"""Finding the training images that are test images too."""

import hashlib
from collections.abc import Hashable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from robustbench_nas.data.files import FileImages
from robustbench_nas.data.images import Images, TensorImages

_AT_A_TIME = 64


class Pixels(Protocol):
    def __len__(self) -> int: ...

    def batch(self, rows: Tensor, device: torch.device | str) -> Tensor: ...


def rows_not_in(test: Images, train: Pixels) -> Tensor:
    """Files are compared by their bytes, since decoding a large folder would take hours. Others by pixels."""
    if isinstance(test, FileImages) and isinstance(train, FileImages):
        sizes = {path.stat().st_size for path in test.paths}
        known: set[Hashable] = {_digest(path.read_bytes()) for path in test.paths}
        is_new = [
            path.stat().st_size not in sizes or _digest(path.read_bytes()) not in known
            for path in train.paths
        ]
    else:
        as_stored = (
            isinstance(test, TensorImages)
            and isinstance(train, TensorImages)
            and test.pixels.dtype == train.pixels.dtype
        )
        known = set(_digests(test, as_stored))
        is_new = [digest not in known for digest in _digests(train, as_stored)]
    return torch.tensor(is_new).nonzero()[:, 0]


def _digests(images: Pixels, as_stored: bool) -> Iterator[bytes]:
    for rows in torch.arange(len(images)).split(_AT_A_TIME):
        pixels = (
            images.pixels[rows]
            if as_stored and isinstance(images, TensorImages)
            else images.batch(rows, "cpu")
        )
        yield from (_digest(image.tobytes()) for image in pixels.cpu().numpy())


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
