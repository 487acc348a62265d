"""rbnas bench."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from robustbench_nas.cli.options import DataDir, Device, DryRun, Settings, Yes, stderr, stdout
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.text import printable


class Executor(StrEnum):
    local = "local"
    slurm = "slurm"


def bench(
    grid: Annotated[str, typer.Option(metavar="NAME|FILE", help="A built-in grid, or a TOML file.")],
    profile: Annotated[str | None, typer.Option(help="In paper_tables: demo, laptop or paper.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="The run folder.", show_default="runs/GRID-PROFILE")
    ] = None,
    data_dir: DataDir = None,
    device: Device = "auto",
    only: Annotated[
        list[str] | None, typer.Option(metavar="TABLE", help="Just this table. Repeatable.")
    ] = None,
    settings: Settings = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="Run seeds 0 to N - 1.")] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Stages at once.", show_default="one per GPU or core")
    ] = None,
    executor: Executor = Executor.local,
    partition: Annotated[str | None, typer.Option(help="Slurm: the partition.")] = None,
    gpus: Annotated[int | None, typer.Option(help="Slurm: GPUs for each job.")] = None,
    time_limit: Annotated[
        int | None, typer.Option(metavar="MINUTES", help="Slurm: each job's limit.")
    ] = None,
    memory: Annotated[int | None, typer.Option(metavar="GB", help="Slurm: memory for each job.")] = None,
    account: Annotated[str | None, typer.Option(help="Slurm: the account to charge.")] = None,
    qos: Annotated[str | None, typer.Option(help="Slurm: the quality of service.")] = None,
    constraint: Annotated[str | None, typer.Option(help="Slurm: the features that nodes need.")] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Search, train and attack what a grid names, then report. The same command resumes."""
    from robustbench_nas.execution.options import Execution, SlurmOptions, check_execution
    from robustbench_nas.grids.grid import load_grid

    settled = load_grid(grid, profile, settings or (), seeds)
    for warning in settled.warnings:
        stderr().print(printable(f"Warning: {warning}"), style="yellow", soft_wrap=True)
    given = {"partition": partition, "gpus": gpus, "minutes": time_limit, "memory_gb": memory}
    given |= {"account": account, "qos": qos, "constraint": constraint}
    job: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if job and executor is Executor.local:
        raise InputError("Options for Slurm jobs need --executor slurm.")
    execution = Execution(
        device=device,
        data_dir=data_dir and data_dir.absolute(),
        workers=workers,
        threads=max(block.threads for table in settled.only(only or ()) for block in table.blocks.values()),
        slurm=SlurmOptions(**job) if executor is Executor.slurm else None,
    )
    check_execution(execution)

    from robustbench_nas.cli.launch import launch
    from robustbench_nas.planning.plan import make_plan
    from robustbench_nas.reporting.report import load_report, write_report
    from robustbench_nas.reporting.terminal import print_leaderboard, print_tables
    from robustbench_nas.store.run_folder import RunFolder

    run = RunFolder(out or Path("runs", "-".join(filter(None, [settled.name, settled.profile]))))
    plan = make_plan(settled, only or (), execution.data_dir)
    summary = launch(run, settled, plan, execution, dry_run=dry_run, yes=yes)
    report = load_report(run)
    write_report(report, run)
    print_tables(report, stdout())
    print_leaderboard(report, stdout())
    stderr().print(printable(f"The report is in {run.report_folder}"), soft_wrap=True)
    if summary.failed:
        raise typer.Exit(1)
