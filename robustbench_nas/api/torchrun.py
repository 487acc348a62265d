"""A command that torchrun has started several times."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from robustbench_nas.execution.helpers import help_in
from robustbench_nas.runtime.process_group import joined, keep_to_loopback


@contextmanager
def leading() -> Iterator[int]:
    """Gives the number of processes. Only the first enters the block; the others help it, and then exit."""
    size = int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1
    if size == 1:
        yield 1
        return
    if os.environ.get("LOCAL_WORLD_SIZE") == str(size):
        keep_to_loopback()
    if rank := int(os.environ["RANK"]):
        help_in(joined(rank, size), f"cuda:{os.environ['LOCAL_RANK']}")
        raise SystemExit
    else:
        with joined(0, size):
            yield size
