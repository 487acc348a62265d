"""Turning the work that stages count into seconds on this machine."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean

import torch
from torch import nn

from robustbench_nas.core.errors import InputError
from robustbench_nas.models.borrowing import plain_checkpoints
from robustbench_nas.planning.cost.counting import Counting
from robustbench_nas.planning.cost.rates import BatchTime, rates_like
from robustbench_nas.runtime.devices import free_memory, selected
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.stages.specs import Planned, Stage
from robustbench_nas.stages.work import Passes

_BATCHES, _FEWEST_IMAGES, _FEW_IMAGES = 3, 2, 8
_FRACTION_FOR_TIMING, _SHORTEST, _LONGEST = 0.02, 0.6, 10.0
BRIEF_SECONDS = 1.5


class Yardstick:
    """Times a few real batches of each kind of work, once.

    Work that is not timed is counted, and taken to differ from its count as the timed work did.
    """

    def __init__(self, device: torch.device, data_dir: Path | None = None, *, brief: bool = False) -> None:
        """A `brief` one times no short work, and stops after `BRIEF_SECONDS`, as a plan's estimate must."""
        self.device, self.data_dir, self.count = device, data_dir, Counting()
        self._is_brief, self._left = brief, BRIEF_SECONDS if brief else math.inf
        self._timed: dict[tuple[str, str], BatchTime | None] = {}
        self._corrections: list[float] = []

    def seconds(self, spec: Stage, others: Mapping[str, Stage] | None = None) -> float:
        """Returns how long `spec` takes in one process. `others` has the stages that it rests on."""
        return self.seconds_of(self.work({**(others or {}), spec.key: spec}, [spec.key])[spec.key])

    def seconds_an_image(self, spec: Stage, others: Mapping[str, Stage] | None = None) -> float:
        """Returns what one more image adds to the steps of a training or a trial."""
        work = self.work({**(others or {}), spec.key: spec}, [spec.key], only_steps=True)[spec.key]
        return self.seconds_of(work) / sum(one.images for one in work) if work else math.nan

    def estimate(self, specs: Mapping[str, Stage], keys: Iterable[str]) -> dict[str, float]:
        return {key: self.seconds_of(work) for key, work in self.work(specs, keys).items()}

    def seconds_of(self, work: list[Passes] | None) -> float:
        correction = geometric_mean(self._corrections or [1])

        def seconds(one: Passes) -> float:
            timed = self._timed[one.network.name, one.name]
            return timed.of(one) if timed else correction * self._counted(one).of(one)

        return math.nan if work is None else sum(map(seconds, work))

    def work(
        self, specs: Mapping[str, Stage], keys: Iterable[str], *, timed: bool = True, only_steps: bool = False
    ) -> dict[str, list[Passes] | None]:
        """Counts and times the work of these stages. A broken plugin gives None, and fails its own stages."""
        planned, found = Planned(specs, self.data_dir), dict[str, list[Passes] | None].fromkeys(keys)
        networks: dict[str, dict[str, list[Passes]]] = {}
        with seeded_globals(0), plain_checkpoints():
            for key in found:
                with _unless_broken():
                    found[key] = work = [one for one in specs[key].cost(planned) if one.trains >= only_steps]
                    for one in work:
                        networks.setdefault(one.network.name, {}).setdefault(one.name, []).append(one)
            for kinds in networks.values():
                build = cache(next(iter(kinds.values()))[0].network.build)  # One network is held at a time.
                for alike in kinds.values():
                    with _unless_broken():
                        self._measure(alike, build, timed)
        return {
            key: work if all((one.network.name, one.name) in self._timed for one in work or ()) else None
            for key, work in found.items()
        }

    def _counted(self, work: Passes) -> BatchTime:
        return rates_like(self.device, work.network.threads).time(work, self.count(work))

    def _measure(self, alike: list[Passes], build: Callable[[], nn.Module], timed: bool) -> None:
        work = max(alike, key=lambda one: one.images)
        if (name := (work.network.name, work.name)) in self._timed:
            return
        self.count(work, build)
        counted, self._timed[name] = self._counted(work), None
        least = _BATCHES * (counted.at(_FEWEST_IMAGES) + counted.at(_FEW_IMAGES))
        allowed = min(_FRACTION_FOR_TIMING * sum(map(counted.of, alike)), self._left / 3, _LONGEST / 3)
        is_worth_it = not self._is_brief or least < 0.05 * sum(map(counted.of, alike))
        if not (timed and is_worth_it and self._left > 0 and least < _LONGEST):
            return
        started, threads, model = self._clock(work), torch.get_num_threads(), build()
        torch.set_num_threads(work.network.threads)
        # Whatever fails here is left to its stage, which can say more, or make do with less memory.
        with suppress(Exception, SystemExit), selected(self.device), seeded_globals(0, self.device):
            self._timed[name] = found = self._time(
                work, model, max(allowed, _SHORTEST * (not self._is_brief))
            )
            self._corrections.append(found.of(work) / counted.of(work))
        torch.set_num_threads(threads)
        self._left -= self._clock(work) - started
        del model
        free_memory(self.device)

    def _time(self, work: Passes, model: nn.Module, allowed: float) -> BatchTime:
        """Times batches as near the real size as the `allowed` seconds permit, and tiny ones beside them."""

        def seconds(size: int) -> float:
            def note() -> None:
                torch.ones((), device=self.device).item()  # This waits for the device.
                ends.append(self._clock(work))

            ends: list[float] = []
            work.perform(model, size, _BATCHES, self.device, note)
            # The first batch of a size also chooses kernels.
            return min(end - start for start, end in pairwise(ends))

        end, size = self._clock(work) + allowed, min(_FEWEST_IMAGES, work.batch_size)
        tiny = size, seconds(size)
        found = BatchTime(0, tiny[1] / size)
        while size < work.batch_size:
            fits = ((end - self._clock(work)) / _BATCHES - found.fixed) / found.an_image
            if size >= _FEW_IMAGES and fits < 1.5 * size:
                break
            size = work.batch_size if 1.25 * fits > work.batch_size else max(int(fits), _FEW_IMAGES)
            size = min(size, work.batch_size)
            found = BatchTime.through(tiny, (size, seconds(size)))
        return found

    def _clock(self, work: Passes) -> float:
        """One thread's own time is that of an idle machine, whatever else runs at the moment."""
        is_alone = self.device.type == "cpu" and work.network.threads == 1
        return time.process_time() if is_alone else time.perf_counter()


@contextmanager
def _unless_broken() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit):
        return
