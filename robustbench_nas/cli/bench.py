"""rbnas bench."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from robustbench_nas.cli import cluster
from robustbench_nas.cli.options import DataDir, Device, DryRun, Settings, Yes, stderr, stdout
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.text import printable


def bench(
    grid: Annotated[str, typer.Option(metavar="NAME|FILE", help="A built-in grid, or a TOML file.")],
    profile: Annotated[
        str | None,
        typer.Option(
            help="In paper_tables: demo, laptop or paper.", show_default="paper; without a GPU, laptop"
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The run folder.", show_default="runs/GRID-PROFILE")
    ] = None,
    data_dir: DataDir = None,
    device: Device = "auto",
    only: Annotated[
        list[str] | None, typer.Option(metavar="TABLE", help="Just this table. Repeatable.")
    ] = None,
    settings: Settings = None,
    seeds: Annotated[
        str | None, typer.Option(metavar="N|LIST", help="Seeds 0 to N - 1, or a list: 3,7 or [3].")
    ] = None,
    workers: cluster.Workers = None,
    executor: cluster.Executor = cluster.Executor.local,
    partition: cluster.Partition = None,
    gpus: cluster.Gpus = None,
    gpu_type: cluster.GpuType = None,
    time_limit: cluster.TimeLimit = None,
    memory: cluster.Memory = None,
    account: cluster.Account = None,
    qos: cluster.Qos = None,
    constraint: cluster.Constraint = None,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Search, train and attack what a grid names, then report. The same command resumes."""
    from robustbench_nas.execution.options import Execution, will_use_gpu
    from robustbench_nas.grids.grid import load_grid

    has_gpu = partial(will_use_gpu, device, on_slurm=executor != cluster.Executor.local)
    settled = load_grid(grid, profile, settings or (), _seeds(seeds), has_gpu)
    for warning in settled.warnings:
        stderr().print(printable(f"Warning: {warning}"), style="yellow", soft_wrap=True)
    slurm = cluster.slurm_options(
        executor,
        partition=partition,
        gpus=gpus,
        gpu_type=gpu_type,
        minutes=time_limit,
        memory_gb=memory,
        account=account,
        qos=qos,
        constraint=constraint,
    )
    execution = Execution(
        device=device,
        data_dir=data_dir and data_dir.absolute(),
        workers=workers,
        threads=settled.threads(only or ()),
        slurm=slurm,
    )

    from robustbench_nas.api.runs import plan_grid
    from robustbench_nas.cli.launch import launch
    from robustbench_nas.reporting.terminal import print_summary

    run = plan_grid(settled, only or (), out, execution)
    summary = launch(run, dry_run=dry_run, yes=yes)
    print_summary(run.report(), stdout(), run.folder)
    if summary.failed:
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
