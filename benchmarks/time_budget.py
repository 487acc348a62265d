"""The command without a grid, beside standard networks that are trained for its whole budget, on one core.

python -m benchmarks.time_budget --dataset DATA --eps 0.1 --out DIR fastnet:width=0.45 resnet18:width=0.125
"""

import argparse
import time
from pathlib import Path
from typing import Any

import robustbench_nas as rb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rivals", nargs="*", help="Each is trained with fgsm-rs and one seed.")
    for name in ("--dataset", "--eps"):
        parser.add_argument(name, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--time-budget", default="10m")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--test-images", type=int, default=2000)
    given = parser.parse_args()
    runs: list[tuple[int, dict[str, Any]]] = [(seed, {}) for seed in range(given.seeds)]
    runs += [(0, {"models": rival, "defenses": "fgsm-rs"}) for rival in given.rivals]
    for number, (seed, keys) in enumerate(runs):
        start = time.monotonic()
        report = rb.bench(
            dataset=given.dataset,
            eps=given.eps,
            time_budget=given.time_budget,
            set=keys | {"test_images": given.test_images},
            seeds=[seed],
            out=given.out / str(number),
            workers=1,
            progress=False,
        )
        (row,) = report.leaderboard[0].rows
        found = f"{row.clean.mean:.1%} clean, {row.worst_case.mean:.1%} robust"
        print(
            f"{'' if keys else 'Chosen: '}{row.name}, seed {seed}: {found}, {time.monotonic() - start:.0f} s"
        )


if __name__ == "__main__":
    main()
