"""Running stages in the scheduler's own process."""

import time

from robustbench_nas.execution.attempt import attempt
from robustbench_nas.execution.messages import Assignment, Deliver, Report

PAUSE_SECONDS = 0.1


class InlineWorker:
    size = 1

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._starting = False
        self._key: str | None = None

    def launch(self, slot: int) -> None:
        self._starting = True

    def send(self, slot: int, key: str) -> None:
        self._key = key

    def listen(self, deliver: Deliver) -> None:
        def progress(share: float) -> None:
            deliver(0, Report(event="progress", share=share))

        if self._starting:
            self._starting = False
            deliver(0, Report(event="ready"))
        elif key := self._key:
            self._key = None
            deliver(0, attempt(self._assignment, key, progress))
        else:
            time.sleep(PAUSE_SECONDS)

    def stop(self) -> None:
        """Nothing outlives a call of `listen`."""
