"""Submitting, watching and cancelling one command's Slurm jobs, with no need for an accounting database."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import submitit

from robustbench_nas.core.errors import InputError
from robustbench_nas.execution.children import import_path
from robustbench_nas.execution.options import SlurmOptions

END_STATES = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
# Slurm accepts a job whose time limit is too long, and keeps it waiting for ever with one of these reasons.
TOO_LONG = {"PartitionTimeLimit", "AssocMaxWallDurationPerJobLimit", "QOSMaxWallDurationPerJobLimit"}


class RefusedError(InputError):
    """sbatch did not take the job."""


class Cluster:
    def __init__(self, folder: Path, options: SlurmOptions, cpus: int, tasks: int = 1) -> None:
        """The name of `folder`, which gets the jobs' scripts and logs, tells these jobs from all others."""
        if found := re.search(r"[%\\\x00-\x1f]", str(folder)):
            raise InputError(f"Slurm misreads {found[0]!r} in the path of a log. Choose another --out.")
        self._folder, self._name, self._minutes = folder, f"rbnas-{folder.name}", options.minutes
        python, nodes = f"{shlex.quote(sys.executable)} -P", options.nodes if tasks > 1 else 1
        if tasks % nodes:
            raise InputError(f"A training's {tasks} processes cannot be spread evenly over --nodes {nodes}.")
        gpus = options.gpus and max(options.gpus, tasks // nodes)
        self._executor = submitit.SlurmExecutor(folder, python=python if tasks > 1 else f"exec {python}")
        self._executor.update_parameters(
            job_name=self._name,
            partition=options.partition,
            account=options.account,
            qos=options.qos,
            constraint=options.constraint,
            time=options.minutes,
            gpus_per_node=f"{options.gpu_type}:{gpus}" if options.gpu_type else gpus or None,
            mem=options.memory_gb and f"{options.memory_gb}G",
            nodes=nodes,
            ntasks_per_node=tasks // nodes,
            cpus_per_task=cpus,
            use_srun=tasks > 1,
            srun_args=["--kill-on-bad-exit=1", f"--cpus-per-task={cpus}"],
            setup=[f"export PYTHONPATH={shlex.quote(import_path())}"],
            stderr_to_stdout=True,
            wckey=None,
            # The scheduler replaces a job that ends, so neither submitit nor Slurm may bring it back.
            signal_delay_s=0,
            additional_parameters={"no-requeue": True},
        )

    def submit(self, function: Callable[..., None], *arguments: object) -> str:
        """The new job's id."""
        try:
            with _outside_any_job():
                return self._executor.submit(function, *arguments).job_id
        except submitit.core.utils.FailedJobError as error:
            reason = " ".join(str(error).replace("sbatch: error:", "").split())
            raise RefusedError(f"Slurm refused a job: {reason}. See the Slurm options in --help.") from None

    def endings(self, jobs: list[str]) -> dict[str, str]:
        """In words, how each of the `jobs` that is over ended."""
        listing = self._ask("squeue", "--all", "--states=all", "--noheader", "--format=%i|%T|%r")
        if listing.returncode:
            return {}  # A busy controller says nothing about any job.
        states = {}
        for line in listing.stdout.splitlines():
            job, states[job], reason = line.split("|", 2)
            if states[job] == "PENDING" and reason in TOO_LONG:
                raise InputError(
                    f"Slurm will never start a job of {self._minutes} minutes ({reason}). Lower --time-limit."
                )
        return {
            job: f"Slurm job {job} ended ({states.get(job, 'no longer listed')}); see {self._log(job)}."
            for job in jobs
            if job not in states or states[job] in END_STATES
        }

    def cancel_all(self) -> None:
        # Cancelling by name also finds a job whose submission was interrupted.
        self._ask("scancel")

    def _log(self, job: str) -> Path:
        return submitit.core.utils.JobPaths(self._folder, job).stdout

    def _ask(self, *command: str) -> subprocess.CompletedProcess[str]:
        filters = ("SQUEUE_", "SCANCEL_")  # A user's defaults could hide these jobs.
        return subprocess.run(
            [*command, f"--name={self._name}", f"--user={os.getuid()}"],
            env={name: value for name, value in os.environ.items() if not name.startswith(filters)},
            capture_output=True,
            text=True,
            check=False,
        )


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """This command may itself be in a job, whose settings must not reach a new one."""
    where_slurm_is = {name: value for name, value in os.environ.items() if name.startswith("SLURM_CONF")}
    with submitit.helpers.clean_env():
        os.environ.update(where_slurm_is)
        yield
