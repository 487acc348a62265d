"""Where and how widely stages run. None of it changes a result."""

import os
import re
import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from robustbench_nas.core.errors import InputError

MAX_WORKERS = 1024
MAX_DEFAULT_CPU_WORKERS = 8
DEFAULT_SLURM_JOBS = 8
MAX_MINUTES = 365 * 24 * 60


@dataclass(frozen=True)
class SlurmOptions:
    """What each job asks for. None leaves the choice to the cluster."""

    partition: str | None = None
    gpus: int = 0
    minutes: int = 240
    memory_gb: int | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    gpu_type: str | None = None
    """The cluster's name for a kind of GPU, such as a100."""
    nodes: int = 1
    """Over how many nodes a training of several processes is spread."""

    def __post_init__(self) -> None:
        _check_range("The number of GPUs for a job", self.gpus, 0, 64)
        _check_range("The number of nodes for a training", self.nodes, 1, 1024)
        _check_range("The time limit in minutes", self.minutes, 1, MAX_MINUTES)
        if self.memory_gb is not None:
            _check_range("The memory of a job in GB", self.memory_gb, 1, 100_000)
        for name in ("partition", "account", "qos", "constraint"):
            # These become #SBATCH lines, where a line break would start a shell command.
            text = getattr(self, name)
            if text is not None and not re.fullmatch(r"[\w.,:@+&|*()\[\]/-]+", text, re.ASCII):
                raise InputError(f"{text!r} is not a Slurm {name}. Give its name, with no spaces or quotes.")
        if self.gpu_type is not None:
            if not re.fullmatch(r"[\w.+-]+", self.gpu_type, re.ASCII):
                raise InputError(
                    f"{self.gpu_type!r} is not a Slurm GPU type. Give its name alone, such as a100; "
                    "`sinfo -o %G` lists them."
                )
            if not self.gpus:
                raise InputError(f"--gpu-type {self.gpu_type} needs jobs that have a GPU. Add --gpus 1.")


@dataclass(frozen=True)
class Execution:
    device: str = "auto"
    data_dir: Path | None = None
    workers: int | None = None
    """None suits the machine, and 1 runs stages in this process. Slurm runs this many jobs."""
    threads: int = 1
    """How many threads one stage uses."""
    slurm: SlurmOptions | None = None
    is_rank_zero: bool = False
    """Whether other processes stand ready to help this one with its trainings, as under torchrun."""

    def will_use_gpu(self) -> bool:
        """A login node may lack the GPUs that its jobs will have."""
        return self.slurm is not None or devices_named(self.device) != ["cpu"]


def check_execution(execution: Execution) -> None:
    """Raise InputError now for whatever would stop every stage later."""
    if execution.workers is not None:
        _check_range("--workers", execution.workers, 1, MAX_WORKERS)
    if execution.slurm is None:
        worker_devices(execution)
    else:
        _check_slurm(execution.device, execution.slurm)


def worker_devices(execution: Execution) -> list[str]:
    """The device of each worker on this machine."""
    devices = devices_named(execution.device)
    count = execution.workers or (_cpu_slots(execution.threads) if devices == ["cpu"] else len(devices))
    return [devices[slot % len(devices)] for slot in range(count)]


def devices_named(name: str) -> list[str]:
    if name == "cpu":
        return [name]
    import torch

    from robustbench_nas.runtime.devices import pick_device

    device = pick_device(name)
    if device.type == "cuda" and ":" not in name:
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return [str(device)]


def _cpu_slots(threads: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores // threads, MAX_DEFAULT_CPU_WORKERS))


def _check_slurm(device: str, options: SlurmOptions) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise InputError(f"A Slurm job cannot use the device {device!r}. Choose auto, cpu or cuda.")
    if device.startswith("cuda") and not options.gpus:
        raise InputError(f"--device {device} needs jobs that have a GPU. Add --gpus 1.")
    if find_spec("submitit") is None:
        raise InputError('Slurm needs submitit. In the rbnas checkout, run: pip install ".[slurm]"')
    if missing := [tool for tool in ("sbatch", "srun", "squeue", "scancel") if not shutil.which(tool)]:
        raise InputError(
            f"Slurm's {missing[0]} is not on the PATH. Run this on a cluster's login node, "
            "or leave out --executor slurm."
        )


def _check_range(what: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high:
        raise InputError(f"{what} must be from {low} to {high:,}, not {value}.")
