"""Getting every stage of a plan done, each after its parents."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from rich.console import Console

from robustbench_nas.core.manifest import PlannedStage
from robustbench_nas.core.records import Failure
from robustbench_nas.execution.backends.devices import Devices
from robustbench_nas.execution.backends.inline import InlineWorker
from robustbench_nas.execution.backends.processes import ProcessWorkers
from robustbench_nas.execution.display import Display, clock_time
from robustbench_nas.execution.forecast import Forecast
from robustbench_nas.execution.messages import Assignment, Report, Workers
from robustbench_nas.execution.options import DEFAULT_SLURM_JOBS, Execution, devices_named, worker_devices
from robustbench_nas.execution.ready_queue import ReadyQueue
from robustbench_nas.execution.worker_pool import WorkerPool
from robustbench_nas.store.atomic import remove_leftovers
from robustbench_nas.store.claims import ClaimedError, claim, holder
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.store.stage_folder import StageFolder

MAX_LOSSES = 4
"""How many workers in a row a stage may lose without getting further."""
WATCH_SECONDS = 0.5


@dataclass
class Summary:
    computed: int = 0
    reused: int = 0
    """How many stages were finished before the run, or meanwhile by another command."""
    failed: dict[str, Failure] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)


def run_stages(
    run: RunFolder,
    stages: Sequence[PlannedStage],
    execution: Execution,
    *,
    costs: Mapping[str, float],
    console: Console,
    processes: Mapping[str, int] | None = None,
    shards: Mapping[str, Sequence[str]] | None = None,
    compute: str = "robustbench_nas.stages.compute:compute_stage",
) -> Summary:
    """Compute the stages that have no record. Parents come before their children in `stages`.

    `processes` has the number for each stage that is to run in several, and `shards` those of each
    stage that has any.
    """
    remove_leftovers(run.root)
    unfinished = run.unfinished(stages)
    for key in {stage.key for stage in stages} - unfinished.keys():
        # A kill may have come between writing the record and deleting this.
        run.stage(key).checkpoint_file.unlink(missing_ok=True)
    pending = list(unfinished.values())
    summary = Summary(reused=len(stages) - len(pending))
    if not pending:
        return summary
    widths = {} if execution.is_rank_zero else dict(processes or {})
    workers = _choose_workers(run, execution, compute, set(widths.values()))
    pools = {one: WorkerPool(one, lends=not execution.slurm) for one in workers.values()}
    forecast = Forecast({stage.key: costs[stage.key] for stage in pending}, workers[1].size)
    try:
        with Display(console, pending, forecast) as display:
            if execution.slurm and execution.slurm.gpus > 1:
                display.warn(
                    "A job computes on one of its GPUs. To use more, raise --workers or set processes."
                )
            by_width = {width: pools[one] for width, one in workers.items()}
            queue, parts = ReadyQueue(pending, costs), dict(shards or {})
            _Scheduler(run, queue, by_width, widths, parts, forecast, display, summary).work()
    finally:
        for one in pools:
            one.stop()
    return summary


def _choose_workers(
    run: RunFolder, execution: Execution, compute: str, widths: set[int]
) -> dict[int, Workers]:
    """For the stages of each number of processes. On Slurm those have jobs of their own size."""
    # A job that was given a GPU must fail if it cannot use it, and not go on slowly on the CPU.
    has_gpus = execution.slurm and execution.slurm.gpus
    device = "cuda" if has_gpus and execution.device == "auto" else execution.device
    assignment = Assignment(
        root=run.root.absolute(), device=device, data_dir=execution.data_dir, compute=compute
    )
    if execution.slurm:
        # It needs submitit, which is an extra.
        from robustbench_nas.execution.backends.slurm import SlurmWorkers

        size = execution.workers or DEFAULT_SLURM_JOBS
        return {
            tasks: SlurmWorkers(assignment, execution.slurm, size=size, cpus=execution.threads, tasks=tasks)
            for tasks in {1, *widths}
        }
    own = worker_devices(execution)
    devices = Devices(own, own if execution.is_rank_zero else devices_named(execution.device))
    # A team ends its leader if a helper dies, and that must not be the user's own process.
    kind = ProcessWorkers if len(own) > 1 or widths else InlineWorker
    return dict.fromkeys({1, *widths}, kind(assignment, devices))


@dataclass(frozen=True)
class _Start:
    """How a stage stood when it was handed to a worker."""

    time: float
    fraction: float
    checkpoint: int | None


@dataclass
class _Scheduler:
    run: RunFolder
    queue: ReadyQueue
    pools: Mapping[int, WorkerPool]
    """By the number of a stage's processes."""
    widths: Mapping[str, int]
    parts: dict[str, Sequence[str]]
    """The shards of a stage, or the stages that it last asked for."""
    forecast: Forecast
    display: Display
    summary: Summary
    starts: dict[str, _Start] = field(default_factory=dict)
    losses: Counter[str] = field(default_factory=Counter)
    elsewhere: dict[str, float] = field(default_factory=dict)
    """When to look again at each stage that another command holds."""

    def work(self) -> None:
        while self.queue:
            self._watch_other_commands()
            self._hand_out()
            self._show()
            for pool in set(self.pools.values()):
                if self.queue:
                    pool.listen(self._hear)

    def _hand_out(self) -> None:
        """No stage takes the workers that one before it in the queue is waiting for."""
        awaited, full, waiting = Counter[WorkerPool](), set[WorkerPool](), []
        while self.queue.ready and full != set(self.pools.values()):
            key = self.queue.take()
            pool = self.pools[width := self.widths.get(key, 1)]
            slots = pool.slots_for(width)
            can_start = not awaited[pool] and len(pool.idle) >= slots
            lacking = awaited[pool] + slots - len(pool.idle) - len(pool.starting)
            if (can_start or (lacking > 0 and pool.has_room)) and self._needs_no_worker(key):
                continue
            if can_start:
                saved = _checkpoint_time(self.run.stage(key))
                with suppress(OSError):  # If the worker is lost, an earlier failure must not seem the cause.
                    self.run.stage(key).failure_file.unlink()
                self.starts[key] = _Start(time.monotonic(), self.forecast.fraction(key), saved)
                self.forecast.start(key, resumed=saved is not None)
                pool.assign(key, width)
                continue
            waiting.append(key)
            awaited[pool] += slots
            for _ in range(lacking):
                if pool.has_room:
                    pool.start_worker()
                else:
                    full.add(pool)
        for key in waiting:
            self.queue.put_back(key)

    def _needs_no_worker(self, key: str) -> bool:
        stage = self.run.stage(key)
        if stage.record():
            self._reuse(key)
        elif holder(stage):
            self.elsewhere[key] = time.monotonic() + WATCH_SECONDS
        else:
            return False
        return True

    def _watch_other_commands(self) -> None:
        for key in [key for key, due in self.elsewhere.items() if due <= time.monotonic()]:
            stage = self.run.stage(key)
            if holder(stage):
                self.elsewhere[key] = time.monotonic() + WATCH_SECONDS
                continue
            del self.elsewhere[key]
            if failure := stage.failure():
                self._fail(key, failure)
            else:
                self.queue.put_back(key)

    def _hear(self, key: str | None, report: Report) -> None:
        if key is None:
            if report.failure:
                self.display.warn(report.failure.message)
        elif report.warning:
            self.display.warn(report.warning, key)
        elif report.event == "progress":
            self.forecast.advance(key, report.fraction)
            self._show()
        else:
            self._conclude(key, report, self.starts.pop(key))

    def _conclude(self, key: str, report: Report, start: _Start) -> None:
        if report.event == "computed":
            self.forecast.advance(key, 1.0)
        elif report.event == "waiting":
            self.forecast.advance(key, report.fraction)
        self.forecast.pause(key)
        match report:
            case Report(event="waiting"):
                self._wait_for(key, report)
            case Report(event="computed"):
                self.summary.computed += 1
                self.queue.finish(key)
                self.display.done(key, f"done in {clock_time(time.monotonic() - start.time)}")
            case Report(event="reused"):
                self._reuse(key)
            case Report(event="claimed"):
                self.elsewhere[key] = time.monotonic() + WATCH_SECONDS
            case Report(event="failed", failure=Failure() as failure):
                self._fail(key, failure)
            case Report(event="lost") if helpers_failure := self.run.stage(key).failure():
                self._fail(key, helpers_failure)
            case Report(event="lost" | "retired", failure=Failure() as failure):
                self._retry(key, start, failure.message)
            case Report(event="left"):
                self.queue.put_back(key)

    def _wait_for(self, key: str, report: Report) -> None:
        # Another search may have got some of them done meanwhile.
        needs = {stage.key: stage for stage in report.needs if not self.run.stage(stage.key).record()}
        if failed := next(filter(None, map(self.summary.failed.get, needs)), None):
            self._store_failure(key, failed)
            self._fail(key, failed)
            return
        self.parts[key] = list(needs)
        for new in self.queue.wait_for(key, list(needs)):
            self.forecast.add(new, key)
            self.display.add(needs[new], key)

    def _retry(self, key: str, start: _Start, how: str) -> None:
        stage = self.run.stage(key)
        # A long training outlasts many time limits. One that saves the same epoch for ever gets no further.
        got_further = (
            _checkpoint_time(stage) != start.checkpoint and self.forecast.fraction(key) > start.fraction
        )
        self.losses[key] = 0 if got_further else self.losses[key] + 1
        if self.losses[key] < MAX_LOSSES or stage.record():
            self.display.warn(f"{how} Trying again.", key)
            self.queue.put_back(key)
            return
        message = (
            f"Stopped {MAX_LOSSES} times in a row before it could save any progress. {how} "
            "It may need more memory, or a longer time limit."
        )
        failure = Failure(cause="killed", message=message)
        self._store_failure(key, failure)
        self._fail(key, failure)

    def _store_failure(self, key: str, failure: Failure) -> None:
        with suppress(ClaimedError, OSError), claim(stage := self.run.stage(key)):
            stage.write_failure(failure)

    def _reuse(self, key: str) -> None:
        self.summary.reused += 1
        self.queue.finish(key)
        self.forecast.drop(key)
        self.display.done(key, "already done")

    def _fail(self, key: str, failure: Failure) -> None:
        skipped = self.queue.fail(key)
        self.summary.failed[key] = failure
        self.summary.skipped += skipped
        # No plan names a trial or a shard, so reports learn of its failure from the stage that needs it.
        for waiting in skipped:
            if key in self.parts.get(waiting, ()):
                self._store_failure(waiting, failure)
        for dropped in (key, *skipped):
            self.forecast.drop(dropped)
        self.display.failed(key, f"{failure.message}\nLog: {self.run.stage(key).log_file}", len(skipped))

    def _show(self) -> None:
        self.display.update(
            list(self.starts),
            len(self.elsewhere),
            sum(len(pool.starting) for pool in set(self.pools.values())),
        )


def _checkpoint_time(stage: StageFolder) -> int | None:
    try:
        return stage.checkpoint_file.stat().st_mtime_ns
    except FileNotFoundError:
        return None
