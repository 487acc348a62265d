"""rbnas bench."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from robustbench_nas.cli.launch import Launch
from robustbench_nas.cli.options import Cluster, Machine, stdout, tell
from robustbench_nas.cli.single_stage import Problem
from robustbench_nas.core.errors import InputError


def bench(
    grid: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|FILE",
            help="A built-in grid, or a TOML file. Without one, give --dataset, --eps and --time-budget.",
        ),
    ] = None,
    profile: Annotated[
        str | None,
        typer.Option(
            help="In paper_tables: demo, laptop or paper.", show_default="paper; without a GPU, laptop"
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The run folder.", show_default="runs/GRID-PROFILE")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="TABLE", help="Just this table. Repeatable.")
    ] = None,
    seeds: Annotated[
        str | None, typer.Option(metavar="N|LIST", help="Seeds 0 to N - 1, or a list: 3,7 or [3].")
    ] = None,
    *,
    problem: Problem,
    launch: Launch,
    machine: Machine,
    cluster: Cluster,
) -> None:
    """Run what a grid names, or find the most robust network for your data. The same command resumes."""
    from robustbench_nas.api.runs import Run, bench_grid, plan_grid
    from robustbench_nas.reporting.terminal import print_summary, print_winner

    execution = cluster.execution(machine)
    keys, changes = problem.keys(), launch.overrides()
    load = partial(bench_grid, grid, keys, overrides=changes, seeds=_seeds(seeds), execution=execution)
    resolved = load(profile)
    for warning in resolved.warnings:
        tell(f"Warning: {warning}", "yellow")
    run = plan_grid(resolved, only or (), out, execution, is_dry=launch.is_dry)

    def planned(other: str) -> Run:
        return plan_grid(load(other), only or (), out, execution, sibling=run, is_dry=True)

    others = [] if profile else [other for other in resolved.profiles if other != resolved.profile]
    is_done = launch.start(run, {other: partial(planned, other) for other in others})
    print_summary(run.report(), stdout(), run.folder)
    for key, is_plain in run.plan.winners.items():
        print_winner(run.folder.stage(key), stdout(), is_plain=is_plain)
    if not is_done:
        raise typer.Exit(1)


def _seeds(written: str | None) -> int | list[int] | None:
    if written is None:
        return None
    try:
        if written.strip().isdecimal():
            return int(written)
        return [int(seed) for seed in written.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise InputError(
            f"--seeds is a count such as 3, or a list such as 3,7; not {written!r:.40}."
        ) from None
