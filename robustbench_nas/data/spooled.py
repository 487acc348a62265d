"""Images from a stream, kept in a temporary file and read back by the batch."""

import hashlib
import tempfile
import weakref
from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor

from robustbench_nas.core.errors import explaining_full_disk
from robustbench_nas.data.images import as_floats

_HASHED_AT_A_TIME = 64


class Spool:
    """Collects streamed images. Floats that are whole 255ths, as most transforms give, take one byte each."""

    def __init__(self, shape: torch.Size) -> None:
        self.shape = shape
        with explaining_full_disk():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 (It lives as long as this object.)
        weakref.finalize(self, self._file.raw.close)  # A flush would only fail again on a full disk.
        self._places: list[tuple[int, torch.dtype]] = []

    def add(self, pixels: Tensor) -> None:
        if pixels.is_floating_point():
            levels = (255 * pixels).round().byte()
            pixels = levels if torch.equal(as_floats(levels), pixels) else pixels
        with explaining_full_disk(f"{tempfile.gettempdir()}, which TMPDIR sets"):
            for image in pixels:
                self._places.append((self._file.tell(), image.dtype))
                self._file.write(image.contiguous().numpy().data)
            self._file.flush()

    def read(self, rows: Iterable[int]) -> Tensor:
        images = []
        for offset, dtype in map(self._places.__getitem__, rows):
            image = torch.empty(self.shape, dtype=dtype)
            self._file.seek(offset)
            self._file.readinto(image.numpy().data)
            images.append(as_floats(image))
        return torch.stack(images)


class SpooledImages:
    def __init__(self, spool: Spool, rows: Tensor, labels: Tensor) -> None:
        self._spool, self._rows, self.labels = spool, rows, labels

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, rows: Tensor, device: torch.device | str) -> Tensor:
        return self._spool.read(self._rows[rows.cpu()].tolist()).to(device)

    def subset(self, rows: Tensor) -> "SpooledImages":
        return SpooledImages(self._spool, self._rows[rows.cpu()], self.labels[rows.cpu()])

    def to(self, device: torch.device | str) -> Self:
        return self

    def fingerprint(self) -> str:
        hasher = hashlib.sha256(repr(tuple(self._spool.shape)).encode() + self.labels.numpy().tobytes())
        for rows in torch.arange(len(self)).split(_HASHED_AT_A_TIME):
            hasher.update(self.batch(rows, "cpu").numpy().data)
        return hasher.hexdigest()[:16]
