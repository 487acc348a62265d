"""Showing a plan, asking before a long one, and running it. `bench`, `search` and `train` share this."""

import shlex
import sys
from collections import Counter
from collections.abc import Mapping

import typer
from rich.console import Console

from robustbench_nas.cli.options import stderr, stdout
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.text import printable
from robustbench_nas.execution.display import clock_time
from robustbench_nas.execution.options import Execution, worker_devices
from robustbench_nas.execution.scheduler import Summary, run_stages
from robustbench_nas.grids.grid import Grid
from robustbench_nas.planning.estimate import estimate_seconds
from robustbench_nas.planning.plan import Plan
from robustbench_nas.planning.storing import store_manifest, store_specs
from robustbench_nas.runtime.devices import hardware_name, pick_device
from robustbench_nas.store.run_folder import RunFolder

ASK_ABOVE_HOURS = 4


def launch(
    run: RunFolder, grid: Grid, plan: Plan, execution: Execution, *, dry_run: bool, yes: bool
) -> Summary:
    if any(path.exists() and not path.is_dir() for path in (run.root, *run.root.parents)):
        raise InputError(f"--out {run.root} cannot be a folder, because a file is in the way.")
    console = stdout() if dry_run else stderr()
    # A login node may lack the device that its jobs will have.
    device = pick_device(None if execution.slurm else execution.device)
    costs = estimate_seconds(plan, list(run.unfinished(plan.stages)), device, execution.data_dir)
    workers = len(worker_devices(execution)) if costs and not execution.slurm else 1
    seconds = max(sum(costs.values()) / workers, _longest_chain(plan, costs))
    if dry_run:
        _print_stages(plan, costs, console)
    _print_size(grid, plan, costs, console)
    if costs:
        who = "1 worker" if workers == 1 else f"{workers} workers"
        estimate = f"Estimated time: {clock_time(seconds)} with {who}, as timed on {hardware_name(device)}."
        console.print(estimate, soft_wrap=True)
    if dry_run:
        raise typer.Exit
    if seconds > ASK_ABOVE_HOURS * 3600 and not yes:
        _confirm(grid, seconds)
    store_manifest(run, plan, grid, shlex.join(["rbnas", *sys.argv[1:]]), execution.data_dir)
    store_specs(run, plan)
    summary = run_stages(run, plan.stages, execution, costs=costs, console=console)
    console.print(
        f"{summary.computed} computed, {summary.reused} reused, "
        f"{len(summary.failed)} failed, {len(summary.skipped)} skipped."
    )
    return summary


def _longest_chain(plan: Plan, costs: Mapping[str, float]) -> float:
    ends: dict[str, float] = {}
    for stage in plan.stages:
        ends[stage.key] = costs.get(stage.key, 0) + max((ends[key] for key in stage.parents), default=0)
    return max(ends.values())


def _print_stages(plan: Plan, costs: Mapping[str, float], console: Console) -> None:
    lines = [
        f"{clock_time(costs[stage.key]) if stage.key in costs else 'done':>12}  {printable(stage.label)}"
        for stage in plan.stages
    ]
    print("\n".join(lines), file=console.file)


def _print_size(grid: Grid, plan: Plan, costs: Mapping[str, float], console: Console) -> None:
    kinds = Counter(plan.specs[stage.key].kind for stage in plan.stages)
    name = f"{grid.name}, profile {grid.profile}" if grid.profile else grid.name
    counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())
    line = f"{name}: {len(plan.stages):,} stages ({counts}); {len(costs):,} to run."
    console.print(printable(line), soft_wrap=True)


def _confirm(grid: Grid, seconds: float) -> None:
    others = " or ".join(f"--profile {name}" for name in grid.smaller_profiles)
    advice = f" For a shorter run, try {others}." if others else ""
    message = f"This plan will take about {seconds / 3600:,.0f} hours.{advice}"
    if not sys.stdin.isatty():
        raise InputError(f"{message} To start it as it is, add --yes.")
    if not typer.confirm(f"{printable(message)} Start it?", err=True):
        raise typer.Exit(2)
