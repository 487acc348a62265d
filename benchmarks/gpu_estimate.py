"""Checks `--estimate-for` against the GPU that is here: python -m benchmarks.gpu_estimate

For a few recipes it times real steps, and fails if one lies outside the estimated range.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from rich.console import Console

from robustbench_nas.api.runs import plan_alone
from robustbench_nas.execution.options import Execution
from robustbench_nas.planning.cost.bill import bill_of
from robustbench_nas.planning.cost.rates import GPUS, find_gpu
from robustbench_nas.runtime.devices import hardware_name, pick_device

RECIPES = ("fast", "wong2020", "rice2020", "wang2023")


def is_within_its_range(recipe: str, gpu: str, device: str, images: int) -> bool:
    # The first epoch also tunes cuDNN, and the pace is the median.
    settings = {"train": {"epochs": 3, "epoch_images": images, "held_out": 0, "extra_share": 0}}
    with tempfile.TemporaryDirectory() as folder:
        run = plan_alone("train", {"recipe": recipe}, settings, 0, Path(folder), Execution(device, workers=1))
        (line,) = bill_of(run.plan, run.pending, find_gpu(gpu), run.yardstick)
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        run.start("benchmarks.gpu_estimate", Console(stderr=True))
        record = run.last_record()
    if record is None or record.pace is None or line.memory is None:
        return False
    (low, high), seconds = line.seconds, 3 * record.pace
    peak = f"{torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if device == "cuda" else "unknown"
    print(
        f"{recipe}: {seconds:.1f} s, estimated {low:.1f} to {high:.1f}; {peak}, estimated "
        f"{line.memory.size / 1e9:.1f} GB"
    )
    return low <= seconds <= high


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", choices=GPUS, help="By default, the one in the device's name.")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--images", type=int, default=10_240)
    parser.add_argument("--recipe", action="append")
    given = parser.parse_args()
    name = hardware_name(pick_device(given.device)).lower().replace(" ", "")
    if not (
        gpu := given.gpu
        or next((known for known in GPUS if all(part in name for part in known.split("-"))), None)
    ):
        parser.error(f"There is no estimate for {name}. Name the nearest with --gpu.")
    results = [
        is_within_its_range(recipe, gpu, given.device, given.images) for recipe in given.recipe or RECIPES
    ]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
