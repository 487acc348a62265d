"""The cascade's time beside the original AutoAttack's, in one run on one thread. It takes 10 to 25 minutes.

python -m benchmarks.cascade_speed --data-dir DIR [resnet20|fast]
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

import robustbench_nas as rb
from benchmarks.cascade_accuracy import CASES, left_by_autoattack
from benchmarks.reference_models import reference_case
from robustbench_nas.runtime.devices import hardware_name

TARGETS = {"resnet20": 80, "fast": 10}


def timed(name: str, count_left: Callable[[], int]) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    left = count_left()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{name}: {left} images left, {cpu:.1f} s of CPU time, {wall:.1f} s of wall time", flush=True)
    return wall, cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("~/.cache/rbnas").expanduser())
    parser.add_argument("case", nargs="?", choices=TARGETS, default="resnet20")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    case, target = CASES[options.case], TARGETS[options.case]
    model, x, y = (
        part.to(options.device) for part in reference_case(case.model, options.data_dir, case.images)
    )
    print(
        f"{case.model}, {case.threat}, {len(x)} images; {hardware_name(x.device)}, torch {torch.__version__}"
    )
    ours = timed("cascade", lambda: int(rb.evaluate(model, x, y, eps=case.threat.eps).robust.sum()))
    theirs = timed("AutoAttack", lambda: left_by_autoattack(model, x, y, case.threat))
    wall, cpu = (slow / fast for slow, fast in zip(theirs, ours, strict=True))
    print(f"cascade is {cpu:.1f}x as fast in CPU time and {wall:.1f}x in wall time; the target is {target}x")
    sys.exit(cpu < target)


if __name__ == "__main__":
    main()
