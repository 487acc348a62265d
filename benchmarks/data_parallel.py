"""One training on one process and on two, beside a plain script: python -m benchmarks.data_parallel

It takes wall time, so nothing else may run meanwhile. It needs Linux, and CIFAR-10 in RBNAS_DATA_DIR.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

from benchmarks.plain_ddp import BATCH, STEPS
from benchmarks.processes import family, torchrun

TARGET = 1.7
TURN_SECONDS = 20


class Side:
    """A command that runs only in its turns. A machine's speed drifts, and so all sides meet the same."""

    def __init__(self, words: list[str], turn: float = TURN_SECONDS) -> None:
        self._command, self._turn, self.seconds = [sys.executable, *words], turn, 0.0
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_over(self) -> bool:
        return self._process is not None and self._process.poll() is not None

    def take_turn(self) -> None:
        started, variables = time.perf_counter(), {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        self.send(signal.SIGCONT)
        self._process = self._process or subprocess.Popen(
            self._command, stdout=subprocess.DEVNULL, env=os.environ | variables
        )
        with suppress(subprocess.TimeoutExpired):
            if code := self._process.wait(self._turn):
                raise subprocess.CalledProcessError(code, self._command)
        self.send(signal.SIGSTOP)
        self.seconds += time.perf_counter() - started

    def send(self, number: int) -> None:
        """To the command and all that it has started."""
        if self._process and not self.is_over:
            for pid in family(self._process.pid):
                with suppress(OSError):
                    os.kill(pid, number)


def ours(processes: int, images: int, device: str, folder: str) -> list[str]:
    """It holds out a fiftieth, as CIFAR-10's recipes do."""
    keys = {"epochs": 1, "epoch_images": images, "batch_size": BATCH, "held_out": images // 50, "lr": 0.05}
    settings = [
        "defaults=fixed",
        f"processes={processes}",
        *(f"train.{key}={one}" for key, one in keys.items()),
    ]
    return [
        *("-m", "robustbench_nas", "train", "benchmarks/reference_models.py:resnet20"),
        *("--dataset", "cifar10", "--eps", "8/255", "--defense", f"pgd:steps={STEPS}"),
        *("--device", device, "--out", f"{folder}/{processes}"),
        *(f"--set={one}" for one in settings),
    ]


def plain(images: int, device: str) -> list[str]:
    return [*torchrun(2), "-m", "benchmarks.plain_ddp", str(images), device]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=20_480)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--without-script", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        two = Side(ours(2, given.images, given.device, folder))
        # One process has longer turns, so that all sides end at about the same time.
        others = {"One process": Side(ours(1, given.images, given.device, folder), TARGET * TURN_SECONDS)}
        if not given.without_script:
            others["The plain script"] = Side(plain(given.images, given.device))
        sides = [*others.values(), two]
        try:
            while running := [side for side in sides if not side.is_over]:
                for side in running:
                    side.take_turn()
        finally:
            for side in sides:
                side.send(signal.SIGCONT)
                side.send(signal.SIGINT)
    print(f"Two processes: {two.seconds:.0f} s")
    for name, side in others.items():
        print(f"{name}: {side.seconds:.0f} s, {side.seconds / two.seconds:.2f} times as long")


if __name__ == "__main__":
    main()
