"""The processes that help a worker on this machine with one training."""

import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from subprocess import PIPE, Popen
from typing import IO, TYPE_CHECKING, cast

from robustbench_nas.execution.allocator import keep_freed_memory
from robustbench_nas.execution.attempt import blames_the_device, describe_error, unfit
from robustbench_nas.execution.children import start_module
from robustbench_nas.store.stage_folder import StageFolder

if TYPE_CHECKING:
    from robustbench_nas.runtime.process_group import ProcessGroup

_FIRST_RANKS_TURN = 5  # Rank 0 mostly meets the same error, and gets these seconds to report it.
_VERDICT = "verdict:"


@contextmanager
def helped_on(devices: Sequence[str], warn: Callable[[str], None] = print) -> Iterator[None]:
    """Be rank 0 of a group with a helper on each sound device. If one dies, so does this process."""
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
            from robustbench_nas.runtime.process_group import (
                joined,
                open_rendezvous,
            )  # Importing torch takes seconds.

            store, address = open_rendezvous(size := 1 + len(sound), on_one_machine=True)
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


def help_in(rendezvous: AbstractContextManager["ProcessGroup"], gpu: str) -> None:
    """Join the trainings of rank 0 until it has no more."""
    from robustbench_nas.stages.kinds.training import join_trainings

    logging.getLogger("robustbench_nas").disabled = True  # Rank 0 says all the same things.
    keep_freed_memory()
    stages: list[StageFolder] = []
    with rendezvous as group:
        try:
            join_trainings(group, gpu, stages.append)
        except Exception as error:
            traceback.print_exc()
            # Rank 0 may never meet this error, and another try would end the same way.
            with suppress(Exception):
                if not blames_the_device(gpu, error):
                    stages[-1].write_failure(describe_error(error))
            time.sleep(_FIRST_RANKS_TURN)
            os._exit(1)


def _main(device: str) -> None:
    def end_with_the_first_rank() -> None:
        os.read(0, 1)
        os._exit(1)

    from robustbench_nas.runtime.process_group import find_rendezvous, joined

    refusal = unfit(device)
    print(_VERDICT, refusal.failure.message if refusal and refusal.failure else "", flush=True)
    os.dup2(2, 1)
    if refusal or not (order := sys.stdin.readline().split()):
        return
    threading.Thread(target=end_with_the_first_rank, daemon=True).start()
    address, rank, size = order
    help_in(joined(int(rank), int(size), find_rendezvous(address, int(size))), device)


if __name__ == "__main__":
    _main(sys.argv[1])
