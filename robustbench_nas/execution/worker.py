"""The loop of a process that computes one stage after another for the scheduler."""

import faulthandler
import math
import os
import pkgutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from robustbench_nas.execution.allocator import keep_freed_memory
from robustbench_nas.execution.attempt import attempt, unfit
from robustbench_nas.execution.helpers import helped_on
from robustbench_nas.execution.messages import Assignment, Report
from robustbench_nas.store.run_folder import RunFolder

Send = Callable[[Report], None]
STANDARD_OUTPUTS = (1, 2)


def serve(assignment: Assignment, orders: Iterable[str], send: Send, *, progress_seconds: float) -> None:
    """An order is a stage's key, and then the device of each helper that is to be started for it."""
    faulthandler.enable()
    keep_freed_memory()
    # Import before taking a stage, so that a worker that cannot start is not blamed on one.
    pkgutil.resolve_name(assignment.compute)
    if refusal := unfit(assignment.device):
        send(refusal)
        return
    send(Report(event="ready"))
    run = RunFolder(assignment.root)
    for key, *helpers in map(str.split, orders):
        with (
            _native_output_to(run.stage(key).log_file),
            helped_on(helpers, lambda warning: send(Report(event="progress", warning=warning))),
        ):
            report = attempt(assignment, run, key, _progress_sender(send, progress_seconds))
            is_spent = report.failure is not None and report.failure.cause != "diverged" and _may_be_broken()
        send(report)
        if report.ends_worker:
            return
        if is_spent:
            break
    send(Report(event="left"))


def _progress_sender(send: Send, interval: float) -> Callable[[float], None]:
    last = -math.inf

    def progress(fraction: float) -> None:
        nonlocal last
        if time.monotonic() - last >= interval:
            last = time.monotonic()
            send(Report(event="progress", fraction=fraction))

    return progress


def _may_be_broken() -> bool:
    """After some errors, every later call of CUDA's fails too, and a team is out of step."""
    torch = sys.modules.get("torch")
    return torch is not None and (torch.cuda.is_initialized() or torch.distributed.is_initialized())


@contextmanager
def _native_output_to(file: Path) -> Iterator[None]:
    """Catch what bypasses sys.stdout and sys.stderr, such as the last words of a crash."""
    saved = {output: os.dup(output) for output in STANDARD_OUTPUTS}
    # If the log cannot be opened, the attempt finds that too and reports it.
    with suppress(OSError), file.open("ab") as log:
        for output in STANDARD_OUTPUTS:
            os.dup2(log.fileno(), output)
    try:
        yield
    finally:
        for output, original in saved.items():
            os.dup2(original, output)
            os.close(original)
