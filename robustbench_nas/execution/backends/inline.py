"""Running stages in the scheduler's own process."""

import time
from collections.abc import Sequence

from robustbench_nas.core.errors import DeviceError
from robustbench_nas.execution.attempt import attempt, unfit
from robustbench_nas.execution.backends.devices import Devices
from robustbench_nas.execution.messages import Assignment, Deliver, Report
from robustbench_nas.store.run_folder import RunFolder

PAUSE_SECONDS = 0.1


class InlineWorker:
    size = 1

    def __init__(self, assignment: Assignment, devices: Devices) -> None:
        self._common, self._devices, self._run = assignment, devices, RunFolder(assignment.root)
        self._starting = False
        self._key: str | None = None
        self._last_failed = False

    @property
    def _assignment(self) -> Assignment:
        return self._common.model_copy(update={"device": self._devices.of_slots[0]})

    def replace_device(self, slot: int) -> bool:
        return self._devices.replace(slot)

    def launch(self, slot: int) -> None:
        self._starting = True

    def send(self, slot: int, key: str, processes: int, lent: Sequence[int]) -> None:
        if self._last_failed and self._assignment.device != "cpu":
            _check_device(self._assignment.device)
        self._key = key

    def listen(self, deliver: Deliver) -> None:
        def progress(fraction: float) -> None:
            deliver(0, Report(event="progress", fraction=fraction))

        if self._starting:
            self._starting = False
            deliver(0, unfit(self._assignment.device) or Report(event="ready"))
        elif key := self._key:
            self._key = None
            report = attempt(self._assignment, self._run, key, progress)
            self._last_failed = report.event == "failed"
            deliver(0, report)
        else:
            time.sleep(PAUSE_SECONDS)

    def stop(self) -> None:
        """Nothing outlives a call of `listen`."""


def _check_device(name: str) -> None:
    from robustbench_nas.runtime.devices import pick_device, still_works  # Importing torch takes seconds.

    if not still_works(pick_device(name)):
        raise DeviceError(
            f"The last stage's error has left {name} unusable in this process. Finished stages are kept: run "
            "the same command in a new process to go on. With --workers 2, the run gets past such a stage."
        )
