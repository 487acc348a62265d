"""Labelled images, served by the batch."""

import hashlib
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

_FRACTION_OF_FREE_MEMORY = 0.25
_MPS_BYTES = 2**30


@runtime_checkable
class Images(Protocol):
    labels: Tensor
    """The labels are int64, and stay on the CPU."""

    def __len__(self) -> int: ...

    def batch(self, rows: Tensor, device: torch.device | str) -> Tensor:
        """Returns a new float32 NCHW tensor in [0, 1]."""

    def subset(self, rows: Tensor) -> "Images": ...

    def to(self, device: torch.device | str) -> "Images":
        """Returns the same images, kept on `device` if they fit there comfortably."""

    def fingerprint(self) -> str:
        """Hashes the pixels and the labels."""


class TensorImages:
    """NCHW pixels in memory: uint8, or floats in [0, 1]."""

    def __init__(self, pixels: Tensor, labels: Tensor, *, fingerprint: str | None = None) -> None:
        self.pixels = pixels.contiguous()
        self.labels = labels.to("cpu", torch.int64)
        self._fingerprint = fingerprint

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, rows: Tensor, device: torch.device | str) -> Tensor:
        return as_floats(self.pixels[rows.to(self.pixels.device)].to(device))

    def subset(self, rows: Tensor) -> "TensorImages":
        return TensorImages(self.pixels[rows.to(self.pixels.device)], self.labels[rows.cpu()])

    def to(self, device: torch.device | str) -> "TensorImages":
        if not _fits(self.pixels.nbytes, torch.device(device)):
            return self
        pixels = self.pixels.to(device)
        return (
            self
            if pixels is self.pixels
            else TensorImages(pixels, self.labels, fingerprint=self._fingerprint)
        )

    def fingerprint(self) -> str:
        if self._fingerprint is None:
            hasher = hashlib.sha256(f"{tuple(self.pixels.shape)} {self.pixels.dtype}".encode())
            hasher.update(self.pixels.cpu().numpy().data)
            hasher.update(self.labels.numpy().tobytes())
            self._fingerprint = hasher.hexdigest()[:16]
        return self._fingerprint


def as_floats(pixels: Tensor) -> Tensor:
    return pixels.float().div_(255) if pixels.dtype == torch.uint8 else pixels.float()


def _fits(size: int, device: torch.device) -> bool:
    if device.type == "cuda":
        return size <= _FRACTION_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0]
    return device.type == "cpu" or size <= _MPS_BYTES
