"""A planned run: what it will cost, and starting it. Commands and Python calls share it."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from rich.console import Console

from robustbench_nas.api.timing import timed_apart
from robustbench_nas.core.errors import BrokenProofError, InputError
from robustbench_nas.core.manifest import Manifest
from robustbench_nas.core.records import Record
from robustbench_nas.core.text import counted, printable
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.execution.display import clock_time
from robustbench_nas.execution.options import (
    DEFAULT_SLURM_JOBS,
    Execution,
    check_execution,
    devices_named,
    worker_devices,
)
from robustbench_nas.execution.scheduler import Summary, run_stages
from robustbench_nas.grids.effects import LoneStage
from robustbench_nas.grids.grid import Grid, resolve_grid
from robustbench_nas.grids.reading import Document, Layer, flattened, read_grid, read_overrides
from robustbench_nas.planning.budget.budget import Budget
from robustbench_nas.planning.budget.dividing import plan_within
from robustbench_nas.planning.cost.shards import with_shards
from robustbench_nas.planning.cost.yardstick import Yardstick
from robustbench_nas.planning.plan import errors_at, make_plan
from robustbench_nas.planning.reasons import reasons_to_run_again
from robustbench_nas.planning.resolving.inputs import Inputs
from robustbench_nas.planning.stage_graph import Plan
from robustbench_nas.planning.storing import store_manifest, store_shards
from robustbench_nas.reporting.report import Report, load_report, write_report
from robustbench_nas.runtime.devices import hardware_name, pick_device
from robustbench_nas.searching.settings import DEFAULT_STRATEGY
from robustbench_nas.store.live import counting_on
from robustbench_nas.store.run_folder import RunFolder

# Commands reach the grids through this module.
__all__ = [
    "Run",
    "bench_grid",
    "plan_alone",
    "plan_grid",
    "prepare_folder",
    "read_overrides",
    "resolve_alone",
]

_NEEDED = {"models": "a model", "dataset": "a dataset", "eps": "eps"}
_MOST_NOTES, _LONG_SECONDS = 12, 3600
_WITHOUT_A_GRID = "best"


class Timing(NamedTuple):
    seconds: dict[str, float]
    """The seconds of each stage, or NaN for one that could not be timed."""
    hardware: str

    @property
    def known(self) -> dict[str, float]:
        return {key: cost for key, cost in self.seconds.items() if not math.isnan(cost)}


@dataclass
class Run:
    folder: RunFolder
    grid: Grid
    plan: Plan
    execution: Execution
    inputs: Inputs | None = None
    sibling: "Run | None" = None
    """Another profile's run, whose data and timings serve this one too."""
    replan: Callable[[], Plan] | None = None
    """Plans again, once the stages have run that a time budget waits for."""
    _costs: dict[str, float] = field(default_factory=dict)
    _manifest: Manifest | None = None
    """The manifest is kept, because another command may replace the stored one meanwhile."""

    @cached_property
    def pending(self) -> list[str]:
        return list(self.folder.unfinished(self.plan.stages))

    @cached_property
    def yardstick(self) -> Yardstick:
        if self.plan.budget:
            return self.plan.budget.yardstick
        if self.sibling:
            return self.sibling.yardstick
        return Yardstick(pick_device(self._devices[0]), self.execution.data_dir, brief=True)

    @cached_property
    def timing(self) -> Timing:
        """Times the stages that are left, on this machine."""
        if self.pending and self._devices[0].startswith("cuda") and self._has_workers:
            return Timing(*timed_apart(self.plan, self.pending, self._devices, self.execution.data_dir))
        seconds = self.yardstick.estimate(self.plan.specs, self.pending)
        return Timing(seconds, hardware_name(self.yardstick.device))

    def estimate(self, console: Console, *, in_full: bool = False) -> float:
        """Time the networks, say how long the run will take, and return that in seconds."""
        costs, hardware = self.timing
        self._costs = self.timing.known
        workers = 1 if self.execution.slurm else self._workers
        # A training's helpers take the places of other workers, and come on top if those are too few.
        seconds = sum(cost / max(workers, self._width(key)) for key, cost in self._costs.items())
        seconds = max(seconds, self._longest_chain())
        self.describe(console, in_full=in_full)
        if any(self._costs.values()):
            time = clock_time(math.ceil(seconds))
            console.print(
                f"Estimated time: {time} with {counted(workers, 'worker')}, as timed on {hardware}.",
                soft_wrap=True,
            )
        if seconds > _LONG_SECONDS and not self.grid.time_budget:
            console.print(
                "To fit it into the time that you have, give a time budget, such as --time-budget 20m."
            )
        if unknown := len(costs) - len(self._costs):
            console.print(
                f"{unknown:,} of the stages could not be timed, and are in no estimate.", soft_wrap=True
            )
        return seconds

    def describe(self, console: Console, *, in_full: bool = False) -> None:
        grid, stages = self.grid, self.plan.stages
        kinds = Counter(self.plan.specs[stage.key].kind for stage in stages)
        name = f"{grid.name}, profile {grid.profile}" if grid.profile else grid.name
        counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())
        size = f"{name}: {len(stages):,} stages ({counts}); {len(self.pending):,} to run."
        reasons = reasons_to_run_again(self.folder, self.plan, set(self.pending))
        notes = self._notes(in_full=in_full)
        lines = [size, *notes, *self.plan.advice, *reasons]
        if grid.is_for_cpu:
            lines.insert(
                0, f"There is no GPU, so this run takes the profile {grid.profile}. --profile names another."
            )
        for line in lines:
            console.print(printable(line), soft_wrap=True)

    def start(self, command: str, console: Console) -> Summary:
        self.refuse_to_start()
        before = 0
        while (budget := self.plan.budget) and self.replan:
            budget.save()
            if not budget.waits_for:
                break
            summary = self._start(command, console, list(budget.waits_for))
            if summary.failed and budget.seconds:
                self._count(summary, console)
                return summary
            before += summary.computed
            self._take(self.replan())
            if summary.failed:  # No other row's time depends on it, so those go on.
                budget.save()
                break
        summary = self._start(command, console)
        summary.computed, summary.reused = summary.computed + before, summary.reused - before
        self._count(summary, console)
        return summary

    def _take(self, plan: Plan) -> None:
        self.plan = plan
        for name in ("pending", "timing"):
            vars(self).pop(name, None)
        self._costs = self.timing.known

    def _start(self, command: str, console: Console, only: Sequence[str] = ()) -> Summary:
        spread, costs = self._spread()
        with counting_on(self.folder, spread.specs):
            self._manifest = store_manifest(
                self.folder, self.plan, self.grid, command, self.execution.data_dir
            )
            self._warn_of_reused(console)
            store_shards(self.folder, spread)
            costs = {stage.key: costs.get(stage.key, 1.0) for stage in spread.stages}
            return run_stages(
                self.folder,
                [stage for stage in spread.stages if stage.key in only or not only],
                self.execution,
                costs=costs,
                console=console,
                processes=spread.processes,
                shards=spread.shards,
            )

    @staticmethod
    def _count(summary: Summary, console: Console) -> None:
        console.print(
            f"{summary.computed} computed, {summary.reused} reused, "
            f"{len(summary.failed)} failed, {len(summary.skipped)} skipped."
        )

    def report(self) -> Report:
        # Evaluations that ran meanwhile have added their rows, and the last to end writes them all.
        with self.folder.plans_locked():
            manifest = None if self.plan.adds_up else self._manifest
            write_report(report := load_report(self.folder, manifest), self.folder, manifest=manifest)
        for warning in (
            one for ranking in report.leaderboard for row in ranking.rows for one in row.warnings
        ):
            if warning.code == Code.BROKEN_PROOF:
                raise BrokenProofError(warning.message)
        return report

    def own_report(self) -> Report:
        """Reports this plan's rows alone, without any that earlier commands left in the folder."""
        assert self._manifest is not None
        return load_report(self.folder, self._manifest.model_copy(update={"tables": tuple(self.plan.tables)}))

    @property
    def last_key(self) -> str:
        """The stage that a lone search or training is for."""
        return self.plan.stages[-1].key

    def last_record(self) -> Record | None:
        return self.folder.stage(self.last_key).record()

    @property
    def _devices(self) -> list[str]:
        """A login node may lack the device that its jobs will have."""
        return devices_named("auto" if self.execution.slurm else self.execution.device)

    @property
    def _workers(self) -> int:
        execution = self.execution
        return (
            (execution.workers or DEFAULT_SLURM_JOBS) if execution.slurm else len(worker_devices(execution))
        )

    @property
    def _has_workers(self) -> bool:
        """Whether other processes compute the stages."""
        is_wide = bool(self.plan.processes) and not self.execution.is_rank_zero
        return bool(self.execution.slurm) or self._workers > 1 or is_wide

    def _width(self, key: str) -> int:
        """Returns how many of the stage's processes can compute at once."""
        asked, execution = self.plan.processes.get(key, 1), self.execution
        if asked == 1 or execution.slurm or execution.is_rank_zero:
            return asked
        return min(asked, len(worker_devices(replace(execution, workers=None))))

    def _spread(self) -> tuple[Plan, dict[str, float]]:
        return with_shards(self.plan, self._costs, self._workers, self.execution.data_dir)

    def _notes(self, *, in_full: bool = False) -> list[str]:
        """A run with tables leaves its settings to the report."""
        labels: dict[str, list[str]] = {}
        for stage in self.plan.stages:
            if (note := self.plan.notes.get(stage.key)) and stage.key in self.pending:
                parts = [*[note.settings] * (in_full or not self.plan.tables), *note.findings]
                labels.setdefault("; ".join(parts), []).append(stage.label)
        labels.pop("", None)
        lines = [
            f"{first}{f', and {len(rest)} more' if rest else ''}: {note}."
            for note, (first, *rest) in labels.items()
        ]
        if len(lines) > _MOST_NOTES:
            lines[_MOST_NOTES:] = ["The settings of the others are in each stage's spec.json."]
        return lines

    def refuse_to_start(self) -> None:
        for stage in self.plan.stages:
            with errors_at(stage.label):
                self.plan.specs[stage.key].refuse_to_start()

    def _warn_of_reused(self, console: Console) -> None:
        records = (self.folder.stage(key).record() for key in self.plan.specs.keys() - self.pending)
        faults = (record.warning(Code.POOLING_FAULT) for record in filter(None, records))
        if fault := next(filter(None, faults), None):
            console.print(f"Warning: {fault.message}", style="yellow", soft_wrap=True)

    def _longest_chain(self) -> float:
        (spread, costs), ends = self._spread(), dict[str, float]()
        for stage in spread.stages:
            before = max((ends[key] for key in stage.parents), default=0)
            ends[stage.key] = before + costs.get(stage.key, 0) / self._width(stage.key)
        return max(ends.values())


def plan_grid(
    grid: Grid,
    only: Sequence[str],
    out: Path | None,
    execution: Execution,
    sibling: Run | None = None,
    *,
    is_dry: bool = False,
) -> Run:
    execution = replace(execution, threads=grid.threads(only))
    folder = prepare_folder(
        out or Path("runs", "-".join(filter(None, [grid.name, grid.profile]))), grid, execution
    )
    inputs = (sibling and sibling.inputs) or Inputs(execution.data_dir)
    if only and grid.time_budget:
        raise InputError("A time budget is divided among a whole grid. Leave it out, or run all tables.")
    make = partial(make_plan, grid, only, execution.data_dir, inputs=inputs, run=folder)
    plan = _planner(make, grid, folder, execution, is_dry=is_dry)
    return Run(folder, grid, plan(), execution, inputs, sibling, plan)


def _planner(
    make: Callable[..., Plan],
    grid: Grid,
    folder: RunFolder,
    execution: Execution,
    *,
    only_searches: bool = False,
    is_dry: bool = False,
) -> Callable[[], Plan]:
    if not (grid.time_budget or grid.shortest_training):
        return make
    is_wide = any(block.processes > 1 for table in grid.tables for block in table.blocks.values())
    if grid.time_budget and (execution.slurm or is_wide):
        raise InputError(
            "A time budget rests on timing each training here, in one process. With Slurm or several "
            "processes, set train.epochs in its place."
        )
    device = pick_device(devices_named("auto" if execution.slurm else execution.device)[0])
    yardstick = Yardstick(device, execution.data_dir, brief=is_dry and not grid.time_budget)
    workers = len(worker_devices(execution)) if grid.time_budget else 1
    budget = Budget(grid, folder, yardstick, workers)
    return partial(plan_within, budget, grid, partial(make, budget=budget), only_searches=only_searches)


def plan_alone(
    kind: LoneStage, keys: Layer, overrides: Layer, seed: int, out: Path, execution: Execution
) -> Run:
    """Plans one search or training, as a stage of the grid that `keys` and `overrides` describe."""
    grid = resolve_alone(kind, keys, overrides, seed)
    folder = prepare_folder(out, grid, execution)
    inputs = Inputs(execution.data_dir, is_tested=False)

    def make(budget: Budget | None = None) -> Plan:
        whole = make_plan(grid, (), execution.data_dir, inputs=inputs, run=folder, budget=budget)
        rows = [row for table in whole.tables for row in table.rows]
        if len(rows) > 1:
            raise InputError(f"These settings describe {len(rows)} models. For more than one, write a grid.")
        (wanted,) = rows[0].runs
        return whole.leading_to(wanted.search or wanted.model)

    plan = _planner(make, grid, folder, execution, only_searches=kind == "search")
    return Run(folder, grid, plan(), execution, replan=plan)


def bench_grid(
    source: Document | str | None,
    keys: Layer,
    profile: str | None,
    overrides: Layer,
    seeds: int | list[int] | None,
    execution: Execution,
) -> Grid:
    """`keys` change a grid. Without one, they make a grid in which rbnas chooses the network."""
    keys = {key: value for key, value in keys.items() if value is not None}
    _refuse_set_twice(keys.keys() & overrides.keys())
    if source is None:
        if missing := [key for key in ("dataset", "eps", "time_budget") if key not in keys | overrides]:
            raise InputError(
                f"Name a grid, or give a dataset, eps and a time budget. {missing[0]} is missing."
            )
        source, keys = Document(keys, Path(_WITHOUT_A_GRID)), {}
    document = read_grid(source) if isinstance(source, str) else source
    return resolve_grid(document, profile, overrides | keys, seeds, has_gpu=execution.will_use_gpu)


def resolve_alone(kind: LoneStage, keys: Layer, overrides: Layer, seed: int) -> Grid:
    keys = {key: value for key, value in keys.items() if value is not None}
    changed = flattened(overrides)
    if kind == "train" and "weights" in changed:
        raise InputError("To start a training from weights, set train.start_from in place of weights.")
    _refuse_set_twice(changed.keys() & {"seeds", *flattened(keys)})
    given = {*keys, *changed, *(["models"] if kind != "train" else [])}
    if kind == "search":
        keys = {"strategies": "abandit" if changed.get("defaults") == "fixed" else DEFAULT_STRATEGY} | keys
    if "recipe" not in given and (missing := [_NEEDED[key] for key in _NEEDED if key not in given]):
        raise InputError(f"Give {' and '.join(missing)}{'' if kind == 'search' else ', or a recipe'}.")
    return resolve_grid(Document(keys, Path(f"rbnas {kind}")), None, overrides, [seed], lone=kind)


def _refuse_set_twice(keys: set[str]) -> None:
    if keys:
        raise InputError(f"{min(keys)} has an argument of its own, which a setting cannot replace. Use that.")


def prepare_folder(out: Path, grid: Grid, execution: Execution) -> RunFolder:
    if any(path.exists() and not path.is_dir() for path in (out, *out.parents)):
        raise InputError(f"--out {out} cannot be a folder, because a file is in the way.")
    check_execution(execution)
    return RunFolder(out, grid=grid.name)
