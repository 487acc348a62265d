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

from robustbench_nas.execution.attempt import attempt
from robustbench_nas.execution.messages import Assignment, Report
from robustbench_nas.store.run_folder import RunFolder

Send = Callable[[Report], None]
STANDARD_OUTPUTS = (1, 2)


def serve(assignment: Assignment, keys: Iterable[str], send: Send, *, progress_seconds: float) -> None:
    faulthandler.enable()
    # Import before taking a stage, so that a worker that cannot start is not blamed on one.
    pkgutil.resolve_name(assignment.compute)
    send(Report(event="ready"))
    for key in keys:
        with _native_output_to(RunFolder(assignment.root).stage(key).log_file):
            report = attempt(assignment, key, _progress_sender(send, progress_seconds))
        send(report)
        if report.failure and report.failure.cause == "error" and _uses_cuda():
            break  # After some CUDA errors, every later call in the process fails too.
    send(Report(event="left"))


def import_path() -> str:
    """A PYTHONPATH with which a worker finds the modules that this process finds."""
    return os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path)


def _progress_sender(send: Send, interval: float) -> Callable[[float], None]:
    last = -math.inf

    def progress(share: float) -> None:
        nonlocal last
        if time.monotonic() - last >= interval:
            last = time.monotonic()
            send(Report(event="progress", share=share))

    return progress


def _uses_cuda() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.cuda.is_initialized()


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
