"""Starting several processes on this machine, and finding them. It needs Linux."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def torchrun(processes: int) -> list[str]:
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    return ["-m", "torch.distributed.run", *meeting, "--nproc-per-node", str(processes)]


def family(process: int) -> Iterator[int]:
    """It and its descendants. Each comes before its children are read, so a caller can stop it first."""
    waiting = [process]
    for pid in waiting:  # The list grows while the loop runs.
        yield pid
        with suppress(OSError):
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                waiting += map(int, children.read_text().split())
