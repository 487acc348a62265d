"""The command without a grid, beside standard networks that are trained for its whole budget, on one core.

python -m benchmarks.time_budget --dataset DATA --eps 0.1 --out DIR fastnet:width=0.45 resnet18:width=0.125
python -m benchmarks.time_budget --dataset DATA --eps 0.1 --out DIR --seeds --neighbours 8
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
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--test-images", type=int, default=2000)
    parser.add_argument("--neighbours", type=int, help="Also search onward, and stop after the final.")
    given = parser.parse_args()
    runs: list[tuple[str, int, dict[str, Any]]] = [(f"seed-{seed}", seed, {}) for seed in given.seeds]
    runs += [(one.partition(":")[0], 0, {"models": one, "defenses": "fgsm-rs"}) for one in given.rivals]
    if given.neighbours:
        brief = {"train.epochs": 1, "test_images": 16, "ranking_attack": "fgsm"}
        runs.append(("onward", 0, {"search.trials": given.neighbours} | brief))
    for name, seed, keys in runs:
        start, cpu = time.monotonic(), time.process_time()
        report = rb.bench(
            dataset=given.dataset,
            eps=given.eps,
            time_budget=given.time_budget,
            set={"test_images": given.test_images} | keys,
            seeds=[seed],
            out=given.out / name,
            workers=1,
            progress=False,
        )
        (row,) = report.tables[0].rows
        print(f"{name}: {time.monotonic() - start:.0f} s, {time.process_time() - cpu:.0f} s of CPU time")
        for entrant, found in row.selection.candidates.items() if row.selection else ():
            print(f"    {found.robust or 0:.1%} of {found.images} held-out images: {entrant}")
        if name != "onward":
            codes = sorted({warning.code for warning in row.warnings + row.worst_case.warnings})
            print(f"  {row.network} + {row.defense}: {row.clean.mean:.2%}, {row.worst_case.mean:.2%}", *codes)


if __name__ == "__main__":
    main()
