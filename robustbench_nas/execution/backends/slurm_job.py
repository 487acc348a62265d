"""A worker inside a Slurm job."""

import os
import signal
import sys
import time
from collections.abc import Iterator

from robustbench_nas.execution.attempt import unfit
from robustbench_nas.execution.backends.mailbox import Mailbox
from robustbench_nas.execution.helpers import help_in
from robustbench_nas.execution.messages import Assignment
from robustbench_nas.execution.worker import serve

IDLE_SECONDS = 60
"""A job gives its node back after this long without a stage, as when its scheduler was killed."""
PAUSE_SECONDS = 0.05
PROGRESS_SECONDS = 2


def work_in_job(
    assignment: Assignment, orders: Mailbox, reports: Mailbox, minutes: int, rendezvous: Mailbox | None = None
) -> None:
    """In a job of several tasks, the first is the worker. It tells the others in `rendezvous` where it is."""
    # submitit ignores this signal, so a cancelled job would hold its stage until Slurm lost patience.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if rendezvous is None:
        return _work(assignment, orders, reports, minutes)
    from robustbench_nas.runtime.process_group import (
        find_rendezvous,
        joined,
        open_rendezvous,
    )  # torch takes seconds.

    rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    if rank:
        gpu = f"cuda:{os.environ['SLURM_LOCALID']}"
        if assignment.device.startswith("cuda") and (refusal := unfit(gpu)):
            reports.post(refusal.model_dump_json())
            sys.exit(1)  # That ends the job before it takes a stage.
        while not (addresses := rendezvous.collect()):
            time.sleep(PAUSE_SECONDS)
        return help_in(joined(rank, size, find_rendezvous(addresses[0], size)), gpu)
    store, address = open_rendezvous(size, on_one_machine=os.environ["SLURM_JOB_NUM_NODES"] == "1")
    rendezvous.post(address)
    with joined(0, size, store):
        return _work(assignment, orders, reports, minutes)


def _work(assignment: Assignment, orders: Mailbox, reports: Mailbox, minutes: int) -> None:
    # Whatever stage a job takes has half the time limit or more to reach a checkpoint or its end.
    keys = take_orders(orders, until=time.monotonic() + 60 * minutes / 2)
    serve(
        assignment,
        keys,
        lambda report: reports.post(report.model_dump_json()),
        progress_seconds=PROGRESS_SECONDS,
    )


def take_orders(orders: Mailbox, *, until: float) -> Iterator[str]:
    """Keys, until the job idles, or has had a stage and is past `until`."""
    idle_since = time.monotonic()
    while time.monotonic() - idle_since < IDLE_SECONDS:
        for key in orders.collect():
            yield key
            idle_since = time.monotonic()
            if idle_since > until:
                return
        time.sleep(PAUSE_SECONDS)
