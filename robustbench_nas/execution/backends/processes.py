"""Workers as processes on this machine. Keys go down standard input, and reports come up standard output."""

import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, cast

from robustbench_nas.execution.backends.devices import Devices
from robustbench_nas.execution.children import start_module
from robustbench_nas.execution.messages import Assignment, Deliver, Report, lost
from robustbench_nas.execution.worker import serve

PAUSE_SECONDS = 0.1


class ProcessWorkers:
    def __init__(self, assignment: Assignment, devices: Devices) -> None:
        self.size, self._assignment, self._devices = len(devices.of_slots), assignment, devices
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._reports: queue.SimpleQueue[tuple[int, subprocess.Popen[bytes], Report]] = queue.SimpleQueue()

    def launch(self, slot: int) -> None:
        own = self._assignment.model_copy(update={"device": self._devices.of_slots[slot]})
        # In a session of its own, it gets no Ctrl-C. The scheduler does, and then stops its workers.
        process = start_module(
            __name__, own.model_dump_json(), stdout=subprocess.PIPE, start_new_session=True
        )
        self._processes[slot] = process
        threading.Thread(target=self._relay, args=(slot, process), daemon=True).start()

    def send(self, slot: int, key: str, processes: int, lent: Sequence[int]) -> None:
        for other in lent:
            self._end(other)  # A GPU in exclusive mode serves one process.
        order = " ".join([key, *(helpers := self._devices.for_helpers(slot, processes, lent))])
        if 1 + len(helpers) < processes:
            warning = f"It has devices for only {1 + len(helpers)} of its {processes} processes."
            self._reports.put((slot, self._processes[slot], Report(event="progress", warning=warning)))
        # If the worker has just died, the report of that is on its way.
        with suppress(BrokenPipeError):
            os.write(cast(IO[bytes], self._processes[slot].stdin).fileno(), f"{order}\n".encode())

    def replace_device(self, slot: int) -> bool:
        return self._devices.replace(slot)

    def listen(self, deliver: Deliver) -> None:
        try:
            slot, process, report = self._reports.get(timeout=PAUSE_SECONDS)
        except queue.Empty:
            return
        if process is not self._processes.get(slot):
            return
        if report.ends_worker:
            self._end(slot)
        deliver(slot, report)

    def stop(self) -> None:
        for slot in list(self._processes):
            self._end(slot)

    def _end(self, slot: int) -> None:
        # Every write is atomic, so a worker has nothing to put in order first.
        process = self._processes.pop(slot)
        process.kill()
        process.wait()
        cast(IO[bytes], process.stdin).close()

    def _relay(self, slot: int, process: subprocess.Popen[bytes]) -> None:
        with cast(IO[bytes], process.stdout) as lines:
            for line in lines:
                # Anything else was printed while Python started, or was cut short by a kill.
                with suppress(ValueError):
                    report = Report.model_validate_json(line)
                    self._reports.put((slot, process, report))
                    if report.ends_worker:
                        return
        code = process.wait()
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
        self._reports.put((slot, process, lost(f"The worker ended with {how}.")))


def _work(assignment: Assignment) -> None:
    # Move both pipes out of the reach of plugins that print or ask.
    orders = os.fdopen(os.dup(0))
    reports = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    keys: queue.SimpleQueue[str] = queue.SimpleQueue()

    def follow_scheduler() -> None:
        for line in orders:
            keys.put(line.strip())
        os._exit(1)  # The pipe closes however the scheduler ends, even by kill -9.

    def send(report: Report) -> None:
        try:
            reports.write(f"\n{report.model_dump_json()}\n")
        except BrokenPipeError:
            os._exit(1)

    threading.Thread(target=follow_scheduler, daemon=True).start()
    serve(assignment, iter(keys.get, None), send, progress_seconds=PAUSE_SECONDS)


if __name__ == "__main__":
    _work(Assignment.model_validate_json(sys.argv[1]))
