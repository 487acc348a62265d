"""Learning-rate schedules. Each gives the share of `lr` in force once the share `done` of steps is over."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from robustbench_nas.training.settings import LoopSettings

_ONE_CYCLE_PEAK = 0.3


def _cosine(done: float, settings: LoopSettings) -> float:
    return (1 + math.cos(math.pi * (done - settings.warmup) / (1 - settings.warmup))) / 2


def _linear(done: float, settings: LoopSettings) -> float:
    return (1 - done) / (1 - settings.warmup)


def _one_cycle(done: float, settings: LoopSettings) -> float:
    peak = settings.warmup or _ONE_CYCLE_PEAK
    return min(done / peak, (1 - done) / (1 - peak))


def _step(done: float, settings: LoopSettings) -> float:
    return settings.step_factor ** sum(done >= milestone for milestone in settings.milestones)


ScheduleName = Literal["cosine", "one-cycle", "linear", "step"]
# These are asked only once the warm-up is over.
SCHEDULES: dict[ScheduleName, Callable[[float, LoopSettings], float]] = {
    "cosine": _cosine,
    "one-cycle": _one_cycle,
    "linear": _linear,
    "step": _step,
}
