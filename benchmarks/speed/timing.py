"""Timing several ways to do one piece of work, in turns."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

import torch


@dataclass
class Side:
    name: str
    run: Callable[[], object]
    difference: float = 0.0
    """How far its result is from the baseline's, relatively."""
    tolerance: float = 0.0

    @property
    def agrees(self) -> bool:
        return self.difference <= self.tolerance


@dataclass(frozen=True)
class Times:
    """Seconds, one value for each round."""

    wall: list[float]
    cpu: list[float]


def race(sides: Sequence[Side], rounds: int, device: torch.device) -> list[Times]:
    """The order reverses each round, so that a drift in the machine's load falls on all sides alike."""
    if device.type == "cuda":
        # The checks warm the CPU up. On CUDA, loaders start and kernels compile in the first epoch.
        for side in sides:
            side.run()
    times = [Times([], []) for _ in sides]
    turns = list(zip(sides, times, strict=True))
    for _ in range(rounds):
        for side, record in turns:
            start = _clocks(device)
            side.run()
            end = _clocks(device)
            record.wall.append(end[0] - start[0])
            record.cpu.append(end[1] - start[1])
        turns.reverse()
    return times


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """The median over rounds, and the range."""
    values = [top / bottom for top, bottom in zip(numerators, denominators, strict=True)]
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def _clocks(device: torch.device) -> tuple[float, float]:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter(), time.process_time()
