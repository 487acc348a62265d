"""How long counted work takes at a device's rates. No figure for a GPU has been checked on one."""

from typing import NamedTuple, Self

import torch

from robustbench_nas.core.errors import InputError, suggest
from robustbench_nas.planning.cost.counting import Counts
from robustbench_nas.stages.work import Passes

_BYTES_FOR_A_WEIGHT = 32  # A batch reads and writes each one several times.


class BatchTime(NamedTuple):
    """The seconds that a batch takes, as a line over its size."""

    fixed: float
    an_image: float

    @classmethod
    def through(cls, small: tuple[int, float], large: tuple[int, float]) -> Self:
        # Noise must make neither part negative, nor further images free.
        mean = large[1] / large[0]
        slope = min(max((large[1] - small[1]) / (large[0] - small[0]), mean / 20), mean)
        return cls(large[1] - slope * large[0], slope)

    def at(self, size: int) -> float:
        return self.fixed + size * self.an_image

    def of(self, work: Passes) -> float:
        return work.images / work.batch_size * self.at(work.batch_size)


class Rates(NamedTuple):
    """What a device does in a second."""

    float32: float
    tf32: float
    bf16: float | None
    moved_bytes: float
    launches: float
    overlaps: bool = False
    """Whether the slowest of arithmetic, traffic and launches hides the others."""

    def is_halved(self, work: Passes) -> bool:
        return work.precision in ("bf16", "auto") and self.bf16 is not None

    def time(self, work: Passes, counts: Counts) -> BatchTime:
        rate = (self.is_halved(work) and self.bf16) or (self.tf32 if work.trains else self.float32)
        bandwidth = self.moved_bytes * (1 + self.is_halved(work))
        fixed = counts.launches / self.launches + _BYTES_FOR_A_WEIGHT * counts.parameters / bandwidth
        parts = counts.operations / rate, counts.moved_bytes / bandwidth
        return (
            BatchTime(0, max(fixed / work.batch_size, *parts))
            if self.overlaps
            else BatchTime(fixed, sum(parts))
        )


class GPU(NamedTuple):
    """From its maker's data sheet. Rates are dense ones, in TFLOP/s."""

    gigabytes: int
    terabytes_a_second: float
    float32: float
    tf32: float
    bf16: float | None

    @property
    def rates(self) -> tuple[Rates, Rates]:
        """What a network gets of it at best and at worst. These are assumptions."""
        return self._used(0.6, 0.8, 5e-6, overlaps=True), self._used(0.2, 0.4, 20e-6, overlaps=False)

    def _used(self, of_rate: float, of_bandwidth: float, launch: float, *, overlaps: bool) -> Rates:
        rate, bandwidth = 1e12 * of_rate, 1e12 * of_bandwidth * self.terabytes_a_second
        halved = self.bf16 and rate * self.bf16
        return Rates(rate * self.float32, rate * self.tf32, halved, bandwidth, 1 / launch, overlaps)


GPUS = {
    "t4": GPU(16, 0.32, 8.1, 8.1, None),
    "v100": GPU(32, 0.9, 15.7, 15.7, None),
    "rtx3090": GPU(24, 0.936, 35.6, 35.6, 71),
    "rtx4090": GPU(24, 1.008, 82.6, 82.6, 165),
    "l40s": GPU(48, 0.864, 91.6, 183, 362),
    "a100-40gb": GPU(40, 1.555, 19.5, 156, 312),
    "a100": GPU(80, 2.039, 19.5, 156, 312),
    "h100": GPU(80, 3.35, 67, 495, 989),
    "h200": GPU(141, 4.8, 67, 495, 989),
}


def find_gpu(name: str) -> GPU:
    if (plain := name.lower().replace(" ", "")) not in GPUS:
        raise InputError(f"No estimate can be made for the GPU {name!r}. {suggest(name, GPUS)}")
    return GPUS[plain]


def rates_like(device: torch.device, threads: int) -> Rates:
    """Returns the rates of a typical device of this kind, which timings then correct."""
    if device.type != "cpu":
        return GPUS["rtx3090"].rates[1]
    return Rates(60e9 * threads, 60e9 * threads, None, 5e9 * threads, 20e3)
