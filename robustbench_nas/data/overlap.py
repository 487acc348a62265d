"""Finding the training images that are test images too."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import torch
from PIL import __version__ as pillow_version
from torch import Tensor

from robustbench_nas.core.values import digest
from robustbench_nas.data.files import FileImages
from robustbench_nas.data.images import Images, TensorImages
from robustbench_nas.data.reading.decoding import opened
from robustbench_nas.store.atomic import write_atomically

_AT_A_TIME = 64
_FEWEST_FILES_REMEMBERED = 2000
_ROUNDING = 0.07  # In levels of 8 bits, float16 is off by less.


class Pixels(Protocol):
    def __len__(self) -> int: ...

    def batch(self, rows: Tensor, device: torch.device | str) -> Tensor: ...


def rows_not_in(test: Images, train: Pixels) -> Tensor:
    """Returns the rows of `train` whose pixels are no test image's, however the two are stored."""
    if isinstance(test, FileImages) and isinstance(train, FileImages):
        copies = _remembered_copies(test, train)
    else:
        copies = _copies(test, train)
    rows = torch.arange(len(train))
    return rows[~torch.isin(rows, torch.tensor(copies, dtype=torch.int64))]


def _remembered_copies(test: FileImages, train: FileImages) -> list[int]:
    """Notes the copies on the disk, or every plan and every worker would decode a large folder again."""
    if len(train) < _FEWEST_FILES_REMEMBERED:
        return _copies_among_files(test, train)
    name = digest([test.fingerprint(), train.fingerprint(), pillow_version])
    note = Path.home() / ".cache" / "rbnas" / "copies" / f"{name}.json"
    with suppress(OSError, ValueError):
        return json.loads(note.read_bytes())
    copies = _copies_among_files(test, train)
    with suppress(OSError):
        write_atomically(note, json.dumps(copies))
    return copies


def _copies_among_files(test: FileImages, train: FileImages) -> list[int]:
    """Finds the copies of test images. Only files whose headers give a test image's size are decoded."""
    sizes = set(map(_sides, test.paths))
    rows = torch.tensor([_sides(path) in sizes for path in train.paths]).nonzero()[:, 0]
    return rows[_copies(test, train.subset(rows))].tolist() if len(rows) else []


def _sides(path: Path) -> frozenset[int]:
    """Returns an image's two sides. A copy may have been saved upright, so the sides have no order."""
    with opened(path) as image:
        return frozenset(image.size)


def _copies(test: Images, train: Pixels) -> list[int]:
    known = set(_digests(test))
    return [row for row, found in enumerate(_digests(train)) if found in known]


def _digests(images: Pixels) -> Iterator[bytes]:
    for rows in torch.arange(len(images)).split(_AT_A_TIME):
        if isinstance(images, TensorImages) and images.pixels.dtype == torch.uint8:
            levels = list(images.pixels[rows].cpu().numpy())
        else:
            levels = [image.numpy() for image in _levels(images.batch(rows, "cpu"))]
        yield from (hashlib.sha256(image.tobytes()).digest() for image in levels)


def _levels(pixels: Tensor) -> list[Tensor]:
    """Each image in 8 bits if it is that but for rounding, and else in 16. Floats depend on who divided."""
    scaled = 255 * pixels.flatten(1)
    coarse = scaled.round()
    fits = ((scaled - coarse).abs_().amax(1) < _ROUNDING).tolist()
    return [
        levels if fit else (257 * image).round().int()
        for image, levels, fit in zip(scaled, coarse.byte(), fits, strict=True)
    ]
