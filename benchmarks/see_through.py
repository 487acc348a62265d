"""Images left, and time taken, when a published model is disguised. It takes about two minutes.

python -m benchmarks.see_through --data-dir DIR
"""

import argparse
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from tabulate import tabulate
from torch import Tensor, nn

import robustbench_nas as rb
from benchmarks.disguises import DISGUISES, LOSSY, Disguised
from benchmarks.reference_models import reference_case

ALLOWED_IMAGES, ALLOWED_TIME = 1, 2.0


@dataclass(frozen=True)
class Case:
    images: int
    eps: str
    attack: str
    disguises: tuple[str, ...]


CASES = {
    "fast": Case(200, "0.33", "pgd", (*DISGUISES, "BMP files", "JPEG files, quality 100")),
    "resnet2b": Case(100, "4/255", "cascade", ("one-hot", "4-bit rounding", "BMP files")),
}


def measure(
    model: nn.Module, x: Tensor, y: Tensor, case: Case, see_through: bool = True
) -> tuple[int, float]:
    """Images left, and the CPU time of the whole call."""
    start = time.process_time()
    result = rb.evaluate(model, x, y, eps=case.eps, attacks=[case.attack], see_through=see_through)
    return int(result.robust.sum()), time.process_time() - start


def compare(name: str, case: Case, data_dir: Path, as_it_is: bool) -> bool:
    """Print one table, and return whether each disguise that changes no answer meets its targets."""
    model, x, y = reference_case(name, data_dir, case.images)
    run = partial(measure, x=x, y=y, case=case)
    run(model)  # The first call pays for imports.
    rows, met = [], True
    for title in case.disguises:
        disguised = Disguised(model, (DISGUISES | LOSSY)[title])
        (truth, bare_time), (left, seconds) = run(model), run(disguised)
        passes = title in LOSSY or (
            abs(left - truth) <= ALLOWED_IMAGES and seconds <= ALLOWED_TIME * bare_time
        )
        unaided = run(disguised, see_through=False)[0] if as_it_is else ""
        rows.append([title, unaided, left, truth, f"{seconds / bare_time:.1f}x", "" if passes else "MISSED"])
        met &= passes
    print(f"\n{name}, {case.attack}, eps {case.eps}, {case.images} images")
    print(tabulate(rows, ["Disguise", "As it is", "Seen through", "Bare model", "Time", ""]), flush=True)
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-dir", type=Path, default=Path("~/.cache/rbnas").expanduser())
    parser.add_argument(
        "--as-it-is", action="store_true", help="also attack without see-through, which is slow"
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    met = [compare(name, case, options.data_dir, options.as_it_is) for name, case in CASES.items()]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
