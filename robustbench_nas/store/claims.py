"""Who is computing a stage. The operating system frees a claim when its process dies."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import Timeout

from robustbench_nas.store.atomic import remove_leftovers
from robustbench_nas.store.locks import locked
from robustbench_nas.store.stage_folder import StageFolder

# This wait is long enough to outlast another process that only looks at the lock.
PATIENCE_SECONDS = 0.02


class ClaimedError(Exception):
    """Another process holds the stage."""


@contextmanager
def claim(stage: StageFolder) -> Iterator[None]:
    """Be the only process that writes to the stage, or raise ClaimedError."""
    stage.path.mkdir(parents=True, exist_ok=True)
    with holding(stage):
        remove_leftovers(stage.path, is_locked=lambda file: file != stage.spec_file)
        try:
            _holder_file(stage).write_text(this_process(), encoding="utf-8")
            yield
        finally:
            _holder_file(stage).unlink(missing_ok=True)


def holder(stage: StageFolder) -> str | None:
    """Describes the living process that has claimed the stage."""
    try:
        name = _holder_file(stage).read_text(encoding="utf-8")
    except FileNotFoundError:
        return None
    try:
        with holding(stage):
            return None
    except (ClaimedError, OSError):  # In a read-only folder the lock cannot be tried, so the name stands.
        return name


def this_process() -> str:
    job = os.environ.get("SLURM_JOB_ID")
    return f"process {os.getpid()} on {socket.gethostname()}" + (f", Slurm job {job}" if job else "")


@contextmanager
def holding(stage: StageFolder) -> Iterator[None]:
    """Locks the stage or raises ClaimedError. It writes nothing, so it works on a full disk."""
    with ExitStack() as held:
        try:
            held.enter_context(locked(stage.path / "lock", patience=PATIENCE_SECONDS))
        except Timeout:
            raise ClaimedError from None
        yield


def _holder_file(stage: StageFolder) -> Path:
    return stage.path / "holder.txt"
