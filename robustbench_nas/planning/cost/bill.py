"""What each table of a plan will cost: stages, arithmetic, memory and time."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from robustbench_nas.planning.cost.counting import Counts
from robustbench_nas.planning.cost.rates import GPU
from robustbench_nas.planning.cost.yardstick import Yardstick
from robustbench_nas.planning.stage_graph import Plan
from robustbench_nas.stages.work import Passes

# Beside the weights lie their gradients, the optimiser's state, the average, and the best and last states.
_COPIES_OF_WEIGHTS = 8
_WORKSPACE, _USABLE_FRACTION = 1.15, 0.9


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
    plan: Plan, pending: Collection[str], seconds: Mapping[str, float] | GPU, yardstick: Yardstick
) -> list[Line]:
    """With a GPU for `seconds`, the times are counted for it, and batches are cut until they fit there."""
    costs, gpu = (
        yardstick.work(plan.specs, pending, timed=False),
        seconds if isinstance(seconds, GPU) else None,
    )

    def line(table: str | None, keys: Collection[str]) -> Line:
        left = [key for key in keys if key in costs]
        work = [(key, one, yardstick.count(one)) for key in left for one in costs[key] or ()]
        if isinstance(seconds, GPU):
            times = [
                sum(rates.time(one, counts).of(one) for _, one, counts in work) for rates in seconds.rates
            ]
        else:
            times = [sum(seconds[key] for key in left if not math.isnan(seconds[key]))]
        operations = sum(one.images * counts.operations for _, one, counts in work)
        steps = (
            _memory(one, counts, plan.processes.get(key, 1), gpu) for key, one, counts in work if one.trains
        )
        unknown = sum(costs[key] is None for key in left)
        return Line(table, len(keys), len(left), operations, max(steps, default=None), tuple(times), unknown)

    tables = [line(table.name, plan.stages_of(table)) for table in plan.tables]
    return tables if len(tables) == 1 else [*tables, line(None, plan.specs)]


def _memory(work: Passes, counts: Counts, processes: int, gpu: GPU | None) -> Memory:
    is_halved = gpu.rates[0].is_halved(work) if gpu else work.precision == "bf16"
    weights, parts, images = 4 * _COPIES_OF_WEIGHTS * counts.parameters, work.parts or 1, work.batch_size
    batch = _WORKSPACE * (images := images * parts) * counts.kept_bytes / (1 + is_halved)
    room, parts = _USABLE_FRACTION * 1e9 * gpu.gigabytes if gpu else math.inf, max(parts, processes)
    while work.parts and weights + batch / parts > room and images >= 4 * parts:
        parts *= 2  # A training does the same when its memory runs out.
    return Memory(weights + batch / parts, parts)
