"""What passes between the scheduler and its workers."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, Protocol

from robustbench_nas.core.manifest import PlannedStage
from robustbench_nas.core.records import Failure
from robustbench_nas.core.values import Frozen


class Assignment(Frozen):
    """All that a worker needs, beside the key of each stage."""

    root: Path
    device: str
    data_dir: Path | None
    compute: str
    """The function that computes a stage, as module:name."""


class Report(Frozen):
    """News of one worker.

    It is `ready` once it has started. Given a stage, it reports `progress`, then that the stage was
    `computed`, is `reused`, is `claimed` by another process, has `failed`, or is `waiting` for the stages
    that it `needs`. At last it has `left` of its own accord, is `lost`, or is `retired` with its device.
    """

    event: Literal[
        "ready", "progress", "computed", "reused", "claimed", "failed", "waiting", "left", "lost", "retired"
    ]
    fraction: float = 0.0
    failure: Failure | None = None
    needs: tuple[PlannedStage, ...] = ()
    warning: str | None = None
    """It comes with `progress`."""

    @property
    def ends_worker(self) -> bool:
        return self.event in ("left", "lost", "retired")


Deliver = Callable[[int, Report], None]


class Workers(Protocol):
    """A way to run workers, at most one in each of `size` slots."""

    size: int

    def launch(self, slot: int) -> None: ...

    def send(self, slot: int, key: str, processes: int, lent: Sequence[int]) -> None:
        """The stage runs in so many processes, on the devices of the `lent` slots too. Their workers end."""

    def replace_device(self, slot: int) -> bool:
        """Give the slot's device up, and say whether its next worker has another."""

    def listen(self, deliver: Deliver) -> None:
        """Pass on each report with its slot, waiting a moment if there is none."""

    def stop(self) -> None: ...


def lost(how: str) -> Report:
    return Report(event="lost", failure=Failure(cause="killed", message=how))


def retired(device: str, reason: str) -> Report:
    return Report(event="retired", failure=Failure(cause="error", message=f"{device} is left out: {reason}."))
