"""The options that say where stages run."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from robustbench_nas.core.errors import InputError

if TYPE_CHECKING:
    from robustbench_nas.execution.options import SlurmOptions


class Executor(StrEnum):
    local = "local"
    slurm = "slurm"


Workers = Annotated[
    int | None, typer.Option(min=1, help="Stages at once.", show_default="one per GPU or core")
]
Partition = Annotated[str | None, typer.Option(help="Slurm: the partition.")]
Gpus = Annotated[int | None, typer.Option(help="Slurm: GPUs for each job.")]
GpuType = Annotated[str | None, typer.Option(help="Slurm: the kind of GPU, such as h100.")]
TimeLimit = Annotated[int | None, typer.Option(metavar="MINUTES", help="Slurm: each job's limit.")]
Memory = Annotated[int | None, typer.Option(metavar="GB", help="Slurm: memory for each job.")]
Account = Annotated[str | None, typer.Option(help="Slurm: the account to charge.")]
Qos = Annotated[str | None, typer.Option(help="Slurm: the quality of service.")]
Constraint = Annotated[str | None, typer.Option(help="Slurm: the features that nodes need.")]


def slurm_options(executor: Executor, **given: Any) -> "SlurmOptions | None":
    from robustbench_nas.execution.options import SlurmOptions

    job = {name: value for name, value in given.items() if value is not None}
    if job and executor is Executor.local:
        raise InputError("Options for Slurm jobs need --executor slurm.")
    return SlurmOptions(**job) if executor is Executor.slurm else None
