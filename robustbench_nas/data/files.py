"""Images that stay on disk, one a file, and are decoded by the batch."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from robustbench_nas.data.images import Images, TensorImages, as_floats
from robustbench_nas.data.reading.decoding import Decoder

_MOST_BYTES_KEPT = 2**30
_FEWEST_THREADS, _MOST_THREADS = 2, 16


@contextmanager
def decoding_threads() -> Iterator[Executor]:
    """Gives threads, which Pillow runs without Python's lock. Work not yet begun is dropped at the end."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = ThreadPoolExecutor(min(max(cores, _FEWEST_THREADS), _MOST_THREADS), "rbnas-decoder")
    try:
        yield threads
    finally:
        threads.shutdown(cancel_futures=True)


class FileImages:
    def __init__(self, paths: Sequence[Path], labels: Tensor, decoder: Decoder) -> None:
        self.labels = labels
        self.paths, self._decoder = paths, decoder
        self._fingerprint: str | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def batch(self, rows: Tensor, device: torch.device | str) -> Tensor:
        return as_floats(self._decoded(rows).to(device))

    def subset(self, rows: Tensor) -> "FileImages":
        return FileImages([self.paths[row] for row in rows.tolist()], self.labels[rows.cpu()], self._decoder)

    def to(self, device: torch.device | str) -> Images:
        decoder = self._decoder
        if len(self) * decoder.channels * decoder.height * decoder.width > _MOST_BYTES_KEPT:
            return self
        pixels = self._decoded(torch.arange(len(self)))
        return TensorImages(pixels, self.labels, fingerprint=self.fingerprint()).to(device)

    def fingerprint(self) -> str:
        """Hashes the files' bytes and how they are decoded, which is quicker than hashing pixels."""
        if self._fingerprint is None:
            decoding = ", ".join([repr(self._decoder), *self._decoder.unusual_steps])
            hasher = hashlib.sha256(decoding.encode() + self.labels.numpy().tobytes())
            for path in self.paths:
                hasher.update(hashlib.sha256(path.read_bytes()).digest())
            self._fingerprint = hasher.hexdigest()[:16]
        return self._fingerprint

    def start_decoding(self, rows: Tensor, threads: Executor) -> Callable[[], Tensor]:
        """Starts to decode. The function returned waits for the threads, and gives the uint8 pixels."""
        decoder = self._decoder
        pixels = np.empty((len(rows), decoder.channels, decoder.height, decoder.width), np.uint8)

        def decode(place: np.ndarray, row: int) -> None:
            place[:] = decoder(self.paths[row])

        tasks = [threads.submit(decode, *pair) for pair in zip(pixels, rows.tolist(), strict=True)]

        def finish() -> Tensor:
            for task in tasks:
                task.result()
            return torch.from_numpy(pixels)

        return finish

    def _decoded(self, rows: Tensor) -> Tensor:
        with decoding_threads() as threads:
            return self.start_decoding(rows, threads)()
