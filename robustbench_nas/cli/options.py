"""Options and consoles that commands share."""

from dataclasses import dataclass, fields, replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.text import printable
from robustbench_nas.execution.options import Execution, SlurmOptions

Json = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]
Seed = Annotated[int, typer.Option(min=0, max=9999, help="All random streams derive from it.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The run folder.")]
Workers = Annotated[
    int | None, typer.Option(min=1, help="Stages at once.", show_default="one per GPU or core")
]


@dataclass(frozen=True, kw_only=True)
class Machine:
    data_dir: Annotated[
        Path | None,
        typer.Option(
            envvar="RBNAS_DATA_DIR",
            help="Where datasets are read from or saved.",
            show_default="~/.cache/rbnas",
        ),
    ] = None
    device: Annotated[
        str, typer.Option(help="auto (CUDA if there is one, else the CPU), cpu, mps, cuda or cuda:N.")
    ] = "auto"

    def execution(self, workers: int | None = 1, threads: int = 1) -> Execution:
        return Execution(self.device, self.data_dir and self.data_dir.absolute(), workers, threads)


class Executor(StrEnum):
    local = "local"
    slurm = "slurm"


@dataclass(frozen=True, kw_only=True)
class Cluster:
    workers: Workers = None
    executor: Annotated[Executor, typer.Option(help="Where stages run.")] = Executor.local
    partition: Annotated[str | None, typer.Option(help="Slurm: the partition.")] = None
    gpus: Annotated[
        int | None,
        typer.Option(help="Slurm: GPUs for each job. A training of several processes gets one for each."),
    ] = None
    nodes: Annotated[
        int | None,
        typer.Option(help="Slurm: the nodes for a training of several processes.", show_default="1"),
    ] = None
    gpu_type: Annotated[str | None, typer.Option(help="Slurm: the kind of GPU, such as h100.")] = None
    minutes: Annotated[
        int | None, typer.Option("--time-limit", metavar="MINUTES", help="Slurm: each job's limit.")
    ] = None
    memory_gb: Annotated[
        int | None, typer.Option("--memory", metavar="GB", help="Slurm: memory for each job.")
    ] = None
    account: Annotated[str | None, typer.Option(help="Slurm: the account to charge.")] = None
    qos: Annotated[str | None, typer.Option(help="Slurm: the quality of service.")] = None
    constraint: Annotated[str | None, typer.Option(help="Slurm: the features that nodes need.")] = None

    def execution(self, machine: Machine) -> Execution:
        job = {
            one.name: value for one in fields(SlurmOptions) if (value := getattr(self, one.name)) is not None
        }
        if job and self.executor is Executor.local:
            raise InputError("Options for Slurm jobs need --executor slurm.")
        slurm = SlurmOptions(**job) if self.executor is Executor.slurm else None
        return replace(machine.execution(self.workers), slurm=slurm)


def stdout() -> Console:
    # Names come from users, so none may be read as markup.
    return Console(markup=False, highlight=False, emoji=False)


def stderr() -> Console:
    return Console(markup=False, highlight=False, emoji=False, stderr=True)


def tell(text: str, style: str = "") -> None:
    """Prints to standard error, which is for all but a command's result."""
    stderr().print(printable(text), style=style, soft_wrap=True)
