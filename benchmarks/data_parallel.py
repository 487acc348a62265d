"""One training on one process and on two, beside a plain script: python -m benchmarks.data_parallel

It takes wall time, so nothing else may run meanwhile. RBNAS_DATA_DIR names the folder with CIFAR-10.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.plain_ddp import BATCH, STEPS

_MEETING = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]


def timed(*words: str) -> tuple[float, str]:
    started, variables = time.perf_counter(), {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    printed = subprocess.check_output([sys.executable, *words], text=True, env=os.environ | variables)
    return time.perf_counter() - started, printed.strip()


def ours(processes: int, images: int, device: str) -> tuple[float, float]:
    """The seconds of the whole command, and of its steps. It holds out a fiftieth, as CIFAR-10's recipes
    do."""
    keys = {"epochs": 1, "epoch_images": images, "batch_size": BATCH, "held_out": images // 50, "lr": 0.05}
    settings = [
        "defaults=fixed",
        f"processes={processes}",
        *(f"train.{key}={value}" for key, value in keys.items()),
    ]
    task = [
        "benchmarks/reference_models.py:resnet20",
        "--dataset",
        "cifar10",
        "--eps",
        "8/255",
        "--device",
        device,
    ]
    with tempfile.TemporaryDirectory() as folder:
        words = [
            *task,
            "--defense",
            f"pgd:steps={STEPS}",
            "--out",
            folder,
            *(f"--set={one}" for one in settings),
        ]
        seconds, model = timed("-m", "robustbench_nas", "train", *words)
        return seconds, json.loads(Path(model).with_name("result.json").read_bytes())["pace"]


def plain(images: int, device: str) -> tuple[float, float]:
    launcher = ["-m", "torch.distributed.run", *_MEETING, "--nproc-per-node", "2"]
    seconds, steps = timed(*launcher, "-m", "benchmarks.plain_ddp", str(images), device)
    return seconds, float(steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=20_480)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    sides = {
        "rbnas, one process": partial(ours, 1),
        "rbnas, two processes": partial(ours, 2),
        "plain script, two processes": plain,
    }
    seconds: dict[str, list[tuple[float, float]]] = {name: [] for name in sides}
    for number in range(given.rounds):
        # A machine's speed drifts, so the order is reversed in every other round.
        for name in reversed(sides) if number % 2 else sides:
            whole, steps = sides[name](given.images, given.device)
            seconds[name].append((whole, steps))
            print(f"{name}: {whole:.0f} s in all, {steps:.0f} s of steps", flush=True)
    two = seconds.pop("rbnas, two processes")
    for name, others in seconds.items():
        for column, part in enumerate(["the whole command", "the steps"]):
            ratios = [other[column] / own[column] for other, own in zip(others, two, strict=True)]
            print(
                f"Speed of two processes against {name}, {part}: "
                f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            )


if __name__ == "__main__":
    main()
