"""Images that stay on disk, one a file, and are decoded by the batch."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robustbench_nas.core.errors import InputError
from robustbench_nas.data.images import Images, TensorImages, as_floats

_MOST_BYTES_KEPT = 2**30
_FEWEST_THREADS, _MOST_THREADS = 2, 16


@contextmanager
def decoding_threads() -> Iterator[Executor]:
    """Pillow decodes without Python's lock, so threads run in parallel. Work not yet begun is dropped."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = ThreadPoolExecutor(min(max(cores, _FEWEST_THREADS), _MOST_THREADS), "rbnas-decoder")
    try:
        yield threads
    finally:
        threads.shutdown(cancel_futures=True)


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path} ({error}). Replace or remove it.") from None


@dataclass(frozen=True)
class Decoder:
    channels: int
    height: int
    width: int
    crop: float | None
    """The share of the shorter side that a central square keeps. None: images must have the size already."""

    def __call__(self, path: Path) -> np.ndarray:
        """uint8, channels first."""
        with opened(path) as stored:
            image = eight_bit(stored, path).convert("L" if self.channels == 1 else "RGB")
        if self.crop:
            image = _central_square(image, self.width, self.crop)
        elif image.size != (self.width, self.height):
            raise InputError(
                f"{path} is {image.width}x{image.height}, but others are {self.width}x{self.height}. "
                "To resize them all, add :size=N to the folder's name."
            )
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


class FileImages:
    def __init__(self, paths: Sequence[Path], labels: Tensor, decoder: Decoder) -> None:
        self.labels = labels
        self._paths, self._decoder = paths, decoder
        self._fingerprint: str | None = None

    def __len__(self) -> int:
        return len(self._paths)

    def batch(self, rows: Tensor, device: torch.device | str) -> Tensor:
        return as_floats(self._decoded(rows).to(device))

    def subset(self, rows: Tensor) -> "FileImages":
        return FileImages([self._paths[row] for row in rows.tolist()], self.labels[rows.cpu()], self._decoder)

    def to(self, device: torch.device | str) -> Images:
        decoder = self._decoder
        if len(self) * decoder.channels * decoder.height * decoder.width > _MOST_BYTES_KEPT:
            return self
        pixels = self._decoded(torch.arange(len(self)))
        return TensorImages(pixels, self.labels, fingerprint=self.fingerprint()).to(device)

    def fingerprint(self) -> str:
        """Of the files' bytes and how they are decoded, which settle the pixels and are quicker to read."""
        if self._fingerprint is None:
            hasher = hashlib.sha256(repr(self._decoder).encode() + self.labels.numpy().tobytes())
            for path in self._paths:
                hasher.update(hashlib.sha256(path.read_bytes()).digest())
            self._fingerprint = hasher.hexdigest()[:16]
        return self._fingerprint

    def start_decoding(self, rows: Tensor, threads: Executor) -> Callable[[], Tensor]:
        """The function returned waits for the threads, and gives the uint8 pixels."""
        decoder = self._decoder
        pixels = np.empty((len(rows), decoder.channels, decoder.height, decoder.width), np.uint8)

        def decode(place: np.ndarray, row: int) -> None:
            place[:] = decoder(self._paths[row])

        tasks = [threads.submit(decode, *pair) for pair in zip(pixels, rows.tolist(), strict=True)]

        def finish() -> Tensor:
            for task in tasks:
                task.result()
            return torch.from_numpy(pixels)

        return finish

    def _decoded(self, rows: Tensor) -> Tensor:
        with decoding_threads() as threads:
            return self.start_decoding(rows, threads)()


def eight_bit(image: Image.Image, path: Path | str) -> Image.Image:
    """Pillow's own conversion clips deeper pixels at 255."""
    if image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    if image.mode in ("I", "F"):
        raise InputError(f"{path} has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits.")
    return image


def _central_square(image: Image.Image, side: int, crop: float) -> Image.Image:
    """Pixel for pixel what torchvision's Resize and CenterCrop give, without its slow import."""
    shorter = round(side / crop)
    width, height = (shorter * length // min(image.size) for length in image.size)
    left, top = round((width - side) / 2), round((height - side) / 2)
    return image.resize((width, height), Image.Resampling.BILINEAR).crop((left, top, left + side, top + side))
