"""What each table of a plan will cost: stages, arithmetic, memory and time."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from robustbench_nas.planning.cost.counting import Counting
from robustbench_nas.planning.cost.estimate import Estimator
from robustbench_nas.planning.cost.gpus import (
    AT_BEST,
    AT_WORST,
    ATTACK_PASSES,
    GPU,
    TRAINING_PASSES,
    Luck,
    is_halved,
    speed_on,
)
from robustbench_nas.planning.cost.speed import Speed, Workload
from robustbench_nas.planning.stage_graph import Plan
from robustbench_nas.stages.inputs import a_training_of

_COPIES_OF_WEIGHTS = (
    8  # With their gradients, the optimiser's state, the average, and the best and last good states.
)
_WORKSPACE = 1.15
_USABLE_FRACTION = 0.9


class Memory(NamedTuple):
    size: float
    """In bytes, for each process."""
    parts: int
    """Into how many a batch is cut."""


class Line(NamedTuple):
    table: str | None
    """None stands for the whole plan, in which shared stages count once."""
    stages: int
    pending: int
    operations: float
    memory: Memory | None
    """That of its largest training step."""
    seconds: tuple[float, ...]
    """On one device: as timed, or at best and at worst."""
    unknown: int
    """How many of its stages are in none of these sums."""


def bill_of(
    plan: Plan, pending: Collection[str], timed: Mapping[str, float], gpu: GPU | None, data_dir: Path | None
) -> list[Line]:
    """With `gpu`, the times are counted for it, and batches are cut until they fit there."""
    count = Counting()

    def on_gpu(gpu: GPU, luck: Luck, work: Workload) -> Speed:
        return speed_on(gpu, luck, work, count(work))

    counter = Estimator(
        plan.specs, lambda work: Speed(ATTACK_PASSES, TRAINING_PASSES).times(count(work).operations), data_dir
    )
    operations, times = counter.stages(list(pending)), [timed]
    if gpu:
        times = [
            Estimator(plan.specs, partial(on_gpu, gpu, luck), data_dir).stages(list(pending))
            for luck in (AT_BEST, AT_WORST)
        ]
    memories = {}
    for key in pending:
        with suppress(Exception):  # The stage is among the unknown ones already.
            memories[key] = _memory(plan, key, counter, count, gpu)

    def line(table: str | None, keys: Collection[str]) -> Line:
        left = [key for key in keys if key in operations]
        sums = [
            sum(costs[key] for key in left if not math.isnan(costs[key])) for costs in (operations, *times)
        ]
        unknown = sum(any(math.isnan(costs[key]) for costs in (operations, *times)) for key in left)
        peak = max(filter(None, map(memories.get, left)), default=None)
        return Line(table, len(keys), len(left), sums[0], peak, tuple(sums[1:]), unknown)

    tables = [line(table.name, plan.stages_of(table)) for table in plan.tables]
    return tables if len(tables) == 1 else [*tables, line(None, plan.specs)]


def _memory(plan: Plan, key: str, estimator: Estimator, count: Counting, gpu: GPU | None) -> Memory | None:
    if (step := estimator.training_step(key)) is None:
        return None
    (work, passes), training = step, a_training_of(plan.specs[key])
    counts, parts = (
        count(work),
        max(training.settings.batch_parts if training else 1, plan.processes.get(key, 1)),
    )
    is_in_bf16 = is_halved(work, gpu) if gpu else work.precision == "bf16"
    weights = 4 * _COPIES_OF_WEIGHTS * counts.parameters
    batch = _WORKSPACE * passes.kept * work.batch_size * counts.kept_bytes / (1 + is_in_bf16)
    # As a final training does when its memory runs out.
    while (
        gpu
        and training
        and weights + batch / parts > _USABLE_FRACTION * gpu.gigabytes * 1e9
        and work.batch_size >= 4 * parts
    ):
        parts *= 2
    return Memory(weights + batch / parts, parts)
