"""Time rbnas against plain PyTorch, and check that both give the same results."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch
from tabulate import tabulate

from benchmarks.speed.attack_race import pgd_attack
from benchmarks.speed.evaluation_races import on_abanditnas, on_resnet20, on_unbreakable_abanditnas
from benchmarks.speed.timing import Side, Times, race, ratios
from benchmarks.speed.training_races import learned_optimizer, mnist_pgd_training, pgd_training, search_trial
from benchmarks.speed.workloads import Workload
from robustbench_nas.plugins.components import resolve
from robustbench_nas.runtime.devices import hardware_name, pick_device
from robustbench_nas.searching.settings import SearchSettings
from robustbench_nas.searching.spaces.cells import CellSpace
from robustbench_nas.strategies.driver import start_strategy


@dataclass(frozen=True)
class Benchmark:
    title: str
    sides: Callable[[Workload], list[Side]]
    cpu: tuple[int, int]
    """Batch size and batches."""
    cuda: tuple[int, int]
    shows_cost: bool = False
    """Whether to show time over the baseline's, not speed."""
    needs_data: bool = False


BENCHMARKS = {
    "search": Benchmark("A search trial (FGSM-RS, MNIST)", search_trial, (64, 2), (512, 54)),
    "train": Benchmark("PGD-7 training of ABanditNAS-6", pgd_training, (8, 1), (96, 5)),
    "graph": Benchmark("PGD-40 training of ABanditNAS-6 on MNIST", mnist_pgd_training, (8, 1), (96, 60)),
    "attack": Benchmark("PGD-20 on ABanditNAS-6", pgd_attack, (8, 1), (250, 1)),
    "resnet20": Benchmark(
        "rb.evaluate with PGD-20 on a trained ResNet-20", on_resnet20, (200, 1), (500, 4), needs_data=True
    ),
    "evaluate": Benchmark("rb.evaluate with PGD-20 on ABanditNAS-6", on_abanditnas, (32, 1), (250, 1)),
    "evaluate-robust": Benchmark(
        "The same, if no image is ever fooled", on_unbreakable_abanditnas, (32, 1), (250, 1)
    ),
    "rnn": Benchmark("rnn-adv over PGD-10, VGG-16", learned_optimizer, (32, 1), (96, 20), shows_cost=True),
}
CUDA_SWITCHES = {
    "bf16": {"precision": "bf16"},
    "fused": {"fused": True},
    "bf16, fused": {"precision": "bf16", "fused": True},
}
COMPILED = {
    "compile": {"compile": True},
    "bf16, fused, compile": {"precision": "bf16", "fused": True, "compile": True},
}


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    device = pick_device(options.device)
    on_gpu = device.type == "cuda"
    torch.set_num_threads(options.threads)
    print(f"{hardware_name(device)}, {options.threads} thread(s), torch {torch.__version__}")
    agreed = True
    for name in options.only or BENCHMARKS:
        benchmark = BENCHMARKS[name]
        if benchmark.needs_data and not options.data_dir:
            print(f"\n{benchmark.title}: left out, for want of --data-dir")
            continue
        batch_size, batches = benchmark.cuda if on_gpu else benchmark.cpu
        switches = CUDA_SWITCHES | (COMPILED if options.compile else {}) if on_gpu else {}
        work = Workload(
            device,
            options.batch_size or batch_size,
            batches,
            options.width,
            options.cheap_order,
            switches,
            options.data_dir,
        )
        torch.manual_seed(0)
        sides = benchmark.sides(work)
        times = race(sides, options.rounds, device)
        print(f"\n{benchmark.title}: {batches} x {work.batch_size} images, median of {options.rounds} rounds")
        print(_table(sides, times, benchmark.shows_cost), flush=True)
        if name == "search" and on_gpu:
            print(whole_search(sides, times, work.images))
        agreed &= all(side.agrees for side in sides)
    return 0 if agreed else 1


def whole_search(sides: list[Side], times: list[Times], images: int) -> str:
    choices = CellSpace(SearchSettings()).choices
    trials = start_strategy(resolve("strategies", "abandit"), choices, None, 0).trials
    minutes = [median(record.wall) * trials * 55_000 / images / 60 for record in times]
    figures = "; ".join(f"{side.name} {total:.1f}" for side, total in zip(sides, minutes, strict=True))
    return (
        f"The paper's MNIST search ({trials} trials), in minutes, extrapolated from these trials: {figures}"
    )


def _table(sides: list[Side], times: list[Times], shows_cost: bool) -> str:
    rows, measure = [], "Cost" if shows_cost else "Speed"
    for side, record in zip(sides, times, strict=True):
        row = [side.name, f"{median(record.wall):.2f}", f"{median(record.cpu):.2f}"]
        if side is not sides[0]:
            top, bottom = (record, times[0]) if shows_cost else (times[0], record)
            verdict = "within" if side.agrees else "FAILS: over"
            row += [ratios(top.wall, bottom.wall), ratios(top.cpu, bottom.cpu)]
            row += [f"{side.difference:.2g}, {verdict} {side.tolerance}"]
        rows.append(row)
    headers = ["", "Wall s", "CPU s", f"{measure}, wall", f"{measure}, CPU", "Results differ by"]
    return tabulate([row + [""] * (len(headers) - len(row)) for row in rows], headers, disable_numparse=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "--device", default="auto" if torch.cuda.is_available() else "cpu", help="cpu or cuda[:N]"
    )
    parser.add_argument("--only", action="append", choices=BENCHMARKS, help="run this one; may be repeated")
    parser.add_argument("--data-dir", type=Path, help="holds CIFAR-10 and checkpoints/resnet20_pgd.pth")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--batch-size", type=int, help="instead of each benchmark's own")
    parser.add_argument("--width", type=float, default=1.0, help="multiplies every network's channels")
    parser.add_argument(
        "--compile", action="store_true", help="on CUDA, also time torch.compile; it takes long"
    )
    parser.add_argument(
        "--cheap-order",
        action="store_true",
        help="give the baseline the cheap order of the denoising product",
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())
