"""The processes that help a worker on this machine with one training."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from subprocess import Popen
from typing import TYPE_CHECKING

from robustbench_nas.execution.children import start_module

if TYPE_CHECKING:
    from robustbench_nas.runtime.team import Team

_LEADERS_TURN = 5  # The leader mostly meets the same error, and gets these seconds to report it.


@contextmanager
def helped_on(devices: Sequence[str]) -> Iterator[None]:
    """Lead a team with a helper on each device. If one dies, so does this process."""
    if not devices:
        yield
        return
    from robustbench_nas.runtime.team import joined, open_meeting  # Importing torch takes seconds.

    size, is_over = 1 + len(devices), threading.Event()
    store, address = open_meeting(size, on_one_machine=True)

    def watch(helper: Popen[bytes]) -> None:
        helper.wait()
        if not is_over.is_set():
            os._exit(1)

    with ExitStack() as stack:
        for rank, device in enumerate(devices, start=1):
            helper = stack.enter_context(start_module(__name__, address, str(rank), str(size), device))
            stack.callback(helper.kill)
            threading.Thread(target=watch, args=[helper], daemon=True).start()
        stack.enter_context(joined(0, size, store))
        stack.callback(is_over.set)
        yield


def help_in(meeting: AbstractContextManager["Team"], device: str) -> None:
    """Follow the team's leader until it has no more work."""
    from robustbench_nas.stages.training import follow

    with meeting as team:
        try:
            follow(team, device)
        except Exception:
            traceback.print_exc()
            time.sleep(_LEADERS_TURN)
            os._exit(1)


def _main(address: str, rank: str, size: str, device: str) -> None:
    def end_with_the_leader() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=end_with_the_leader, daemon=True).start()
    from robustbench_nas.runtime.team import go_to_meeting, joined

    help_in(joined(int(rank), int(size), go_to_meeting(address, int(size))), device)


if __name__ == "__main__":
    _main(*sys.argv[1:])
