"""Workers as Slurm jobs. Keys and reports pass through files in the run folder."""

import itertools
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from robustbench_nas.execution.backends.mailbox import Mailbox
from robustbench_nas.execution.backends.slurm_cluster import Cluster, RefusedError
from robustbench_nas.execution.backends.slurm_job import PAUSE_SECONDS, work_in_job
from robustbench_nas.execution.messages import Assignment, Deliver, Report, lost
from robustbench_nas.execution.options import SlurmOptions
from robustbench_nas.store.run_folder import RunFolder

SQUEUE_SECONDS = 10
MAX_READS_A_SECOND = 200


@dataclass
class _Job:
    id: str
    orders: Mailbox
    reports: Mailbox
    key: str | None = None


class SlurmWorkers:
    def __init__(
        self, assignment: Assignment, options: SlurmOptions, *, size: int, cpus: int, tasks: int = 1
    ) -> None:
        self.size = size
        self._assignment, self._minutes = assignment, options.minutes
        self._folder = assignment.root / "slurm" / uuid.uuid4().hex[:8]
        self._cluster = Cluster(self._folder, options, cpus, tasks)
        self._tasks = tasks
        self._numbers = itertools.count()
        self._jobs: dict[int, _Job] = {}
        self._refusals: dict[int, str] = {}
        self._next_squeue = time.monotonic() + SQUEUE_SECONDS

    def launch(self, slot: int) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        number = next(self._numbers)
        orders, reports = (Mailbox(self._folder / f"worker{number}.{box}") for box in ("orders", "reports"))
        rendezvous = Mailbox(self._folder / f"worker{number}.rendezvous") if self._tasks > 1 else None
        try:
            job = self._cluster.submit(
                work_in_job, self._assignment, orders, reports, self._minutes, rendezvous
            )
            self._jobs[slot] = _Job(job, orders, reports)
        except RefusedError as error:
            if number == 0:
                raise
            # The options were good once, so this is an outage or a cap on jobs. Try again later.
            self._refusals[slot] = str(error)

    def send(self, slot: int, key: str, processes: int, lent: Sequence[int]) -> None:
        """The job has a task for each process already."""
        self._jobs[slot].key = key
        self._jobs[slot].orders.post(key)

    def replace_device(self, slot: int) -> bool:
        return True  # Slurm chooses the next job's.

    def listen(self, deliver: Deliver) -> None:
        time.sleep(max(PAUSE_SECONDS, len(self._jobs) / MAX_READS_A_SECOND))
        # Ask Slurm before reading, so that a job's last reports come before the news of its end.
        endings = self._endings() if time.monotonic() >= self._next_squeue else {}
        for slot in list(self._jobs):
            self._relay(slot, deliver, endings.pop(slot, None))
        for slot, refusal in endings.items():
            deliver(slot, lost(refusal))

    def stop(self) -> None:
        self._cluster.cancel_all()

    def _endings(self) -> dict[int, str]:
        ended = self._cluster.endings([job.id for job in self._jobs.values()])
        self._next_squeue = time.monotonic() + SQUEUE_SECONDS
        refusals, self._refusals = self._refusals, {}
        return refusals | {slot: ended[job.id] for slot, job in self._jobs.items() if job.id in ended}

    def _relay(self, slot: int, deliver: Deliver, ending: str | None) -> None:
        job = self._jobs[slot]
        reports = [Report.model_validate_json(line) for line in job.reports.collect()]
        for report in [*reports, lost(ending)] if ending else reports:
            if job.key and report.event != "progress":
                # Listing a folder makes NFS forget that it found no record there a moment ago.
                list(RunFolder(self._assignment.root).stage(job.key).path.glob("*"))
            deliver(slot, report)
            if report.ends_worker:
                del self._jobs[slot]
                return
