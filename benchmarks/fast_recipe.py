"""Robust accuracy against CPU time, for the recipe `fast` and for a baseline script, on one thread each.

    python -m benchmarks.fast_recipe OUT --data-dir DIR --length 0.25 --length 1 --seed 0 1 2
    python -m benchmarks.fast_recipe OUT --data-dir DIR --baseline SCRIPT

Runs add up in OUT/results.jsonl, from which a table and a plot are made. The baseline is called as
`SCRIPT DIR --seed N`, and prints "... CPU seconds" and then "clean ...%, cascade ...%".
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

import torch
from tabulate import tabulate

import robustbench_nas as rb
from benchmarks.reference_models import first_test_images
from robustbench_nas.reporting.plots.canvas import add_legend, new_figure, styled, svg_of, use_log_x
from robustbench_nas.runtime.devices import hardware_name

EPS, IMAGES = 0.031, 1000
BASELINE = "the baseline script"


def ours(length: float, seed: int, data_dir: Path, runs: Path) -> dict:
    """The time is that of the whole call, with reading the data, the held-out checks and saving."""
    out = runs / f"fast-{length:g}-{seed}"
    if out.exists():
        sys.exit(f"{out} is there already, and a resumed training cannot be timed. Delete it.")
    started = time.process_time()
    model = rb.train(
        None,
        recipe=f"fast:length={length}",
        seed=seed,
        out=out,
        device="cpu",
        data_dir=data_dir,
        progress=False,
    )
    seconds = time.process_time() - started
    result = rb.evaluate(model, *first_test_images("cifar10", data_dir, IMAGES), eps=EPS)
    figures = {"seconds": seconds, "clean": result.clean_accuracy, "cascade": result.robust_accuracy}
    return {
        "name": f"fast:length={length:g}",
        **figures,
        "warnings": [found.code for found in result.warnings],
    }


def baseline(script: Path, seed: int, data_dir: Path) -> dict:
    printed = subprocess.check_output([sys.executable, script, data_dir, "--seed", str(seed)], text=True)
    found = re.search(r"([\d.]+) CPU seconds.*clean ([\d.]+)%, cascade ([\d.]+)%", printed, re.DOTALL)
    seconds, clean, cascade = map(float, found.groups())
    return {
        "name": BASELINE,
        "seconds": seconds,
        "clean": clean / 100,
        "cascade": cascade / 100,
        "warnings": [],
    }


def summarise(out: Path) -> str:
    """Times compare only on one kind of CPU, so each has its own baseline."""
    lines = [json.loads(line) for line in (out / "results.jsonl").read_text(encoding="utf-8").splitlines()]
    runs: dict[tuple[str, str], list[dict]] = {}
    for line in sorted(lines, key=lambda line: (line["hardware"], line["seconds"])):
        runs.setdefault((line["hardware"], line["name"]), []).append(line)
    rows = []
    for (hardware, name), own in runs.items():
        mean = {key: fmean(run[key] for run in own) for key in ("seconds", "clean", "cascade")}
        unit = [run["seconds"] for run in runs.get((hardware, BASELINE), ())]
        rows.append(
            {
                "CPU": hardware,
                "Training": name,
                "Seeds": len(own),
                "CPU seconds": f"{mean['seconds']:,.0f}",
                "Of the baseline's": f"{mean['seconds'] / fmean(unit):.2f}" if unit else "",
                "Clean": f"{100 * mean['clean']:.1f}",
                "`cascade`": f"{100 * mean['cascade']:.1f}",
                "By seed": ", ".join(
                    f"{100 * run['cascade']:.1f}" for run in sorted(own, key=lambda run: run["seed"])
                ),
                "Warnings": ", ".join(sorted({code for run in own for code in run["warnings"]})),
            }
        )
    table = tabulate(rows, "keys", "pipe", disable_numparse=True)
    text = f"{table}\n\nCIFAR-10, L∞ {EPS}, the first {IMAGES:,} test images; one thread.\n"
    (out / "table.md").write_text(text, encoding="utf-8")
    (out / "accuracy-by-time.svg").write_bytes(plot(lines))
    return text


def plot(lines: list[dict]) -> bytes:
    with styled():
        figure = new_figure(9, 3.2)
        titles = {"cascade": "Accuracy under cascade (%)", "clean": "Clean accuracy (%)"}
        for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
            for number, hardware in enumerate(dict.fromkeys(line["hardware"] for line in lines)):
                for is_baseline, name, marker in ((False, "fast", "o"), (True, BASELINE, "x")):
                    chosen = [
                        (line["seconds"], 100 * line[key])
                        for line in lines
                        if line["hardware"] == hardware and (line["name"] == BASELINE) == is_baseline
                    ]
                    if chosen:
                        axes.plot(
                            *zip(*chosen, strict=True), f"C{number}{marker}", label=f"{name}, {hardware}"
                        )
            use_log_x(axes)
            axes.set(xlabel="CPU seconds of training", ylabel=title)
        add_legend(figure, *axes.get_legend_handles_labels())
        return svg_of(figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--data-dir", type=Path, default=Path("~/.cache/rbnas").expanduser())
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where the models are stored")
    parser.add_argument("--length", type=float, action="append", default=[])
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--seed", type=int, nargs="+", default=[0])
    options = parser.parse_args()
    torch.set_num_threads(1)
    options.out.mkdir(parents=True, exist_ok=True)
    rb.train  # noqa: B018 (Imports are timed on neither side.)

    def keep(result: dict, seed: int) -> None:
        with (options.out / "results.jsonl").open("a", encoding="utf-8") as file:
            print(
                json.dumps(result | {"seed": seed, "hardware": hardware_name(torch.device("cpu"))}), file=file
            )

    for seed in options.seed:
        for length in options.length:
            keep(ours(length, seed, options.data_dir, options.runs), seed)
        if options.baseline:
            keep(baseline(options.baseline, seed, options.data_dir), seed)
    print(summarise(options.out))


if __name__ == "__main__":
    main()
