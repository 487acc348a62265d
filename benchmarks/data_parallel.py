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
from pathlib import Path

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
    given = parser.parse_args()
    sides = {
        "rbnas, one process": ours(1, given.images, given.device),
        "rbnas, two processes": ours(2, given.images, given.device),
        "plain script, two processes": plain(given.images, given.device),
    }
    first = sides["rbnas, one process"]
    for name, (whole, steps) in sides.items():
        print(
            f"{name}: {whole:.0f} s in all ({first[0] / whole:.2f}x), {steps:.0f} s of steps "
            f"({first[1] / steps:.2f}x)"
        )


if __name__ == "__main__":
    main()
