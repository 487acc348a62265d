"""The processes that help a worker on this machine with one training."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from subprocess import PIPE, Popen
from typing import IO, TYPE_CHECKING, cast

from robustbench_nas.execution.attempt import blames_the_device, describe_error, unfit
from robustbench_nas.execution.children import start_module
from robustbench_nas.store.stage_folder import StageFolder

if TYPE_CHECKING:
    from robustbench_nas.runtime.team import Team

_LEADERS_TURN = 5  # The leader mostly meets the same error, and gets these seconds to report it.
_VERDICT = "verdict:"


@contextmanager
def helped_on(devices: Sequence[str], warn: Callable[[str], None] = print) -> Iterator[None]:
    """Lead a team with a helper on each device that proves sound. If one dies, so does this process."""
    is_over = threading.Event()

    def watch(helper: Popen[bytes]) -> None:
        helper.wait()
        if not is_over.is_set():
            os._exit(1)

    with ExitStack() as stack:
        helpers = []
        for device in devices:
            helpers.append(stack.enter_context(start_module(__name__, device, stdout=PIPE)))
            stack.callback(helpers[-1].kill)
        if sound := [helper for helper in helpers if _is_sound(helper, warn)]:
            from robustbench_nas.runtime.team import joined, open_meeting  # Importing torch takes seconds.

            store, address = open_meeting(size := 1 + len(sound), on_one_machine=True)
            for rank, helper in enumerate(sound, start=1):
                threading.Thread(target=watch, args=[helper], daemon=True).start()
                os.write(cast(IO[bytes], helper.stdin).fileno(), f"{address} {rank} {size}\n".encode())
            stack.enter_context(joined(0, size, store))
            stack.callback(is_over.set)
        yield


def _is_sound(helper: Popen[bytes], warn: Callable[[str], None]) -> bool:
    lines = (line.decode(errors="replace").partition(_VERDICT) for line in cast(IO[bytes], helper.stdout))
    if fault := next((rest.strip() for _, found, rest in lines if found), "A helper could not start."):
        warn(f"{fault} This training goes on with fewer processes.")
    return not fault


def help_in(meeting: AbstractContextManager["Team"], gpu: str) -> None:
    """Follow the team's leader until it has no more work."""
    from robustbench_nas.stages.training import follow

    stages: list[StageFolder] = []
    with meeting as team:
        try:
            follow(team, gpu, stages.append)
        except Exception as error:
            traceback.print_exc()
            # The leader may never meet this error, and another try would end the same way.
            with suppress(Exception):
                if not blames_the_device(gpu, error):
                    stages[-1].write_failure(describe_error(error))
            time.sleep(_LEADERS_TURN)
            os._exit(1)


def _main(device: str) -> None:
    def end_with_the_leader() -> None:
        os.read(0, 1)
        os._exit(1)

    from robustbench_nas.runtime.team import go_to_meeting, joined

    refusal = unfit(device)
    print(_VERDICT, refusal.failure.message if refusal and refusal.failure else "", flush=True)
    os.dup2(2, 1)
    if refusal or not (order := sys.stdin.readline().split()):
        return
    threading.Thread(target=end_with_the_leader, daemon=True).start()
    address, rank, size = order
    help_in(joined(int(rank), int(size), go_to_meeting(address, int(size))), device)


if __name__ == "__main__":
    _main(sys.argv[1])
