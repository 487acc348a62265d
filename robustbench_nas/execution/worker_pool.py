"""Keeping as many workers as there is work for, and knowing which stage each one has."""

from collections.abc import Callable

from robustbench_nas.core.errors import DeviceError
from robustbench_nas.execution.messages import Report, Workers

MAX_FAILED_STARTS = 5
"""How many may fail beyond one for each slot, since a single mishap can end every worker at once."""


class WorkerPool:
    def __init__(self, workers: Workers, *, lends: bool = False) -> None:
        self._workers, self._lends = workers, lends
        self._lent: dict[int, int] = {}
        """For a slot whose worker has given way, the slot that has its device."""
        self._empty = list(reversed(range(workers.size)))
        self._failed_starts = 0
        self.starting: set[int] = set()
        self.idle: list[int] = []
        self.busy: dict[int, str] = {}

    @property
    def has_room(self) -> bool:
        """Whether one more worker may start."""
        return bool(self._empty) and not self._starts_keep_failing()

    def slots_for(self, processes: int) -> int:
        """How many workers a stage holds: its own, and those whose devices its helpers borrow."""
        alive = len(self.starting) + len(self.idle) + len(self.busy) + len(self._lent)
        return max(1, min(processes, alive + len(self._empty) * self.has_room)) if self._lends else 1

    def start_worker(self) -> None:
        slot = self._empty.pop()
        self.starting.add(slot)
        self._workers.launch(slot)

    def assign(self, key: str, processes: int) -> None:
        slot, *lent = (self.idle.pop() for _ in range(self.slots_for(processes)))
        self.busy[slot] = key
        self._lent |= dict.fromkeys(lent, slot)
        self._workers.send(slot, key, processes, lent)

    def listen(self, hear: Callable[[str | None, Report], None]) -> None:
        """Pass on each report, with the key of the stage that its worker had."""
        self._workers.listen(lambda slot, report: hear(self._note(slot, report), report))

    def _note(self, slot: int, report: Report) -> str | None:
        if report.event == "progress":
            return self.busy[slot]
        if slot in self.starting:
            self.starting.remove(slot)
            self._note_start(report)
        elif report.ends_worker:
            self._failed_starts = 0  # If a cap on jobs kept new workers out, there is room now.
            if slot in self.idle:
                self.idle.remove(slot)
        for lent in [lent for lent, borrower in self._lent.items() if borrower == slot]:
            del self._lent[lent]
            self._empty.append(lent)
        key = self.busy.pop(slot, None)
        if report.event != "retired" or self._workers.replace_device(slot):
            (self._empty if report.ends_worker else self.idle).append(slot)
        elif report.failure and not (self._empty or self.starting or self.idle or self.busy):
            raise DeviceError(
                f"{report.failure.message} No device is left. Finished stages are kept: run the same "
                "command to go on."
            )
        return key

    def _note_start(self, report: Report) -> None:
        if self._lends and report.event == "retired":
            return  # The next worker gets another device, and there are only so many.
        self._failed_starts = self._failed_starts + 1 if report.failure else 0
        if report.failure and self._starts_keep_failing() and not (self.starting or self.idle or self.busy):
            raise ChildProcessError(
                f"{self._failed_starts} workers in a row ended before they could start. "
                f"{report.failure.message} Finished stages are kept: run the same command to go on."
            )

    def _starts_keep_failing(self) -> bool:
        return self._failed_starts >= MAX_FAILED_STARTS + self._workers.size
