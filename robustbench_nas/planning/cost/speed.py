"""How long a network takes for one image: timed on this machine or, where that would be slow, counted."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError
from robustbench_nas.models.cost import count_multiply_adds, image_shape
from robustbench_nas.runtime.contiguous import no_guard_left_on
from robustbench_nas.runtime.memory import is_out_of_memory

TIMING_SECONDS = 20.0
"""After this long, further networks are counted instead of timed. After twice as long, neither."""
MOST_TIMED_PARAMETERS = 80_000_000
_SECONDS_FOR_ONE = 8.0
_LIKE_SIZE = 8  # Networks within this factor in multiply-adds use the hardware about equally well.
_LONG_ENOUGH = 0.3  # A batch that takes this many seconds shows the cost of an image well enough.

Builder = Callable[[], nn.Module]


@dataclass(frozen=True)
class Speed:
    """Seconds per image for a pass forward and back."""

    attack: float
    training: float

    def times(self, factor: float) -> "Speed":
        return Speed(factor * self.attack, factor * self.training)


class Workload(NamedTuple):
    """A network, and how a stage runs it."""

    name: str
    """It is equal for networks that cost the same on batches of one size."""
    build: Builder
    outline: Builder
    """It gives the same network as `build`, but need not give it any values."""
    info: DataInfo
    batch_size: int
    precision: str | None = None
    """That of a training. An evaluation has none, and computes in plain float32."""


@dataclass
class _Timing:
    outline: Builder
    info: DataInfo
    speed: Speed

    @cached_property
    def operations(self) -> int:
        """It is 0 for a network that cannot be counted."""
        try:
            return count_multiply_adds(self.outline(), image_shape(self.info))
        except Exception:  # A user's network may need its values, and fail in any way without them.
            return 0


class _TooCostly(BaseException):
    """It must pass through code that reports any `Exception` as a fault of the model."""


class SpeedMeter:
    def __init__(self, device: torch.device) -> None:
        self._device, self._started = device, time.monotonic()
        self._slowest: Speed | None = None
        self._timings: list[_Timing] = []
        self._speeds: dict[str, Speed] = {}

    def __call__(self, work: Workload) -> Speed:
        if work.name not in self._speeds:
            self._speeds[work.name] = Speed(math.nan, math.nan)  # It stays so if the network fails.
            self._speeds[work.name] = self.measure(work.build, work.outline, work.info, work.batch_size)
        return self._speeds[work.name]

    def measure(self, build: Builder, outline: Builder, info: DataInfo, batch_size: int) -> Speed:
        spent = time.monotonic() - self._started
        if spent > 2 * TIMING_SECONDS and self._slowest:
            return self._slowest
        speed = None
        if spent < TIMING_SECONDS:
            with suppress(_TooCostly), _limited():
                speed = self._timed_if_it_fits(build, info, batch_size)
        if speed:
            self._timings.append(_Timing(outline, info, speed))
        speed = speed or self._counted(outline, info)
        self._slowest = max(speed, self._slowest or speed, key=lambda speed: speed.training)
        return speed

    def _timed_if_it_fits(self, build: Builder, info: DataInfo, batch_size: int) -> Speed | None:
        try:
            return _timed(build(), image_shape(info), batch_size, self._device)
        except Exception as error:
            if isinstance(error, InputError) and not is_out_of_memory(error):
                raise
            return None

    def _counted(self, outline: Builder, info: DataInfo) -> Speed:
        try:
            operations = count_multiply_adds(outline(), image_shape(info))
        except InputError as error:
            raise RuntimeError("The network cannot be built without its values.") from error
        # A narrow network takes several times as long for each operation as the yardstick does.
        peers = [
            timing.speed.times(operations / timing.operations)
            for timing in self._timings
            if operations / _LIKE_SIZE < timing.operations < operations * _LIKE_SIZE
        ]
        if not peers:
            return self._for_one_operation.times(operations)
        return Speed(median(peer.attack for peer in peers), median(peer.training for peer in peers))

    @cached_property
    def _for_one_operation(self) -> Speed:
        with torch.random.fork_rng(devices=[]):
            yardstick = nn.Sequential(*(nn.Conv2d(64, 64, 3, padding=1) for _ in range(2)))
        operations = count_multiply_adds(yardstick, (64, 16, 16))
        speed = _timed(yardstick, (64, 16, 16), 32 if self._device.type == "cpu" else 2048, self._device)
        return speed.times(1 / operations)


@contextmanager
def _limited() -> Iterator[None]:
    """Stop building or running a network once it turns out too large or too slow."""
    deadline, sizes = time.monotonic() + _SECONDS_FOR_ONE, []

    def check_time(*_: object) -> None:
        if time.monotonic() > deadline:
            raise _TooCostly

    def check_size(_module: nn.Module, _name: str, weight: Tensor | None) -> None:
        sizes.append(0 if weight is None or nn.parameter.is_lazy(weight) else weight.numel())
        if sum(sizes) > MOST_TIMED_PARAMETERS:
            raise _TooCostly

    with no_guard_left_on(), ExitStack() as stack:
        stack.enter_context(every_module.register_module_forward_pre_hook(check_time))
        stack.enter_context(every_module.register_module_parameter_registration_hook(check_size))
        yield


def _timed(model: nn.Module, shape: tuple[int, ...], batch_size: int, device: torch.device) -> Speed:
    model.to(device)

    def seconds(images: int, *, training: bool) -> float:
        x: Tensor = torch.full((images, *shape), 0.5, device=device)
        model.train(training)
        started = time.perf_counter()
        loss = model(x.requires_grad_()).sum()
        loss.backward(inputs=None if training else [x])
        assert x.grad is not None
        x.grad.sum().item()  # This waits for the device.
        return time.perf_counter() - started

    def settled(images: int, *, training: bool) -> float:
        # The first pass of a shape also chooses kernels.
        return min(seconds(images, training=training) for _ in range(2))

    images = 2
    while (attack := settled(images, training=False)) < _LONG_ENOUGH and images < batch_size:
        images = min(4 * images, batch_size)
    return Speed(attack / images, settled(images, training=True) / images)
