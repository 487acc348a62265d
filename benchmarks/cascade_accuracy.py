"""How many images the cascade leaves, beside the original AutoAttack.

    python -m benchmarks.cascade_accuracy --data-dir DIR [CASE]...
    python -m benchmarks.cascade_accuracy --model FILE --dataset digits --eps 0.1

The published checkpoints' AutoAttack counts are recorded here, since each takes up to an hour;
--rerun measures them again. For --model, AutoAttack always runs.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import pyautoattack
import torch
from torch import Tensor, nn

import robustbench_nas as rb
from benchmarks.reference_models import first_test_images, reference_case
from robustbench_nas.attacks.adapters.common import NORM_NAMES
from robustbench_nas.core.threat import ThreatModel

ALLOWED_EXCESS = 2


@dataclass(frozen=True)
class Case:
    model: str
    images: int
    threat: ThreatModel
    autoattack: int | None = None
    """Images left by the original, with seed 0."""
    certified: float = 0.0
    """The published share that no valid attack can break."""


CASES = {
    "fast": Case("fast", 1000, ThreatModel.parse(0.3), autoattack=797),
    "trades": Case("trades", 500, ThreatModel.parse(0.3), autoattack=453),
    "resnet2b": Case("resnet2b", 1000, ThreatModel.parse("2/255"), autoattack=550),
    "fast-l2": Case("fast", 500, ThreatModel.parse(2, "l2"), autoattack=21),
    "resnet2b-l2": Case("resnet2b", 300, ThreatModel.parse(0.5, "l2"), autoattack=58),
    "resnet2b-l1": Case("resnet2b", 200, ThreatModel.parse(3, "l1"), autoattack=40),
    "resnet20": Case("resnet20", 200, ThreatModel.parse("8/255"), autoattack=62),
    "convex": Case("convex", 10_000, ThreatModel.parse(0.1), certified=0.942),
}


class Counted(nn.Module):
    """Counts the images that go forward or backward through a model, or through any copy of it."""

    passes = 0

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        self._count(x)
        if x.requires_grad:
            x = x.view_as(x)
            x.register_hook(self._count)
        return self.model(x)

    @staticmethod
    def _count(batch: Tensor) -> None:
        Counted.passes += len(batch)


def left_by_autoattack(model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel) -> int:
    """The original, called as RobustBench calls it, with none of our code in between."""
    model.eval().requires_grad_(False)
    original = pyautoattack.AutoAttack(
        model, norm=NORM_NAMES[threat.norm], eps=threat.eps, seed=0, device=x.device
    )
    _, predicted = original.run_standard_evaluation(x, y)
    return int((predicted == y).sum())


def compare(name: str, case: Case, model: nn.Module, x: Tensor, y: Tensor, rerun: bool, seeds: int) -> bool:
    """Print one row, and return whether it meets its target."""
    threat, chosen = case.threat, range(1 if case.certified else seeds)
    Counted.passes = 0
    results = [
        rb.evaluate(Counted(model), x, y, eps=threat.eps, norm=threat.norm, seed=seed) for seed in chosen
    ]
    left = [int(result.robust.sum()) for result in results]
    if case.certified:
        against, met = f"certified {case.certified:.1%}", min(left) >= case.certified * len(x)
    else:
        theirs = (
            left_by_autoattack(model, x, y, threat) if rerun or case.autoattack is None else case.autoattack
        )
        against, met = f"AutoAttack {theirs}", fmean(left) <= theirs + ALLOWED_EXCESS
    codes = [[warning.code for warning in result.warnings] for result in results]
    print(
        f"{name}, {threat}, {len(x)} images: cascade {left}, mean {fmean(left):.1f}, "
        f"{Counted.passes / len(x) / len(left):.0f} passes an image; {against}; "
        f"{'met' if met else 'MISSED'}; warnings {codes}",
        flush=True,
    )
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)}; all by default")
    parser.add_argument("--data-dir", type=Path, default=Path("~/.cache/rbnas").expanduser())
    parser.add_argument("--seeds", type=int, default=3, help="how many seeds the cascade runs with")
    parser.add_argument("--device", default="cpu", help="where the cases run")
    parser.add_argument("--rerun", action="store_true")
    parser.add_argument("--model", type=Path, help="a model file of rbnas, in place of the cases")
    parser.add_argument("--dataset", default="digits")
    parser.add_argument("--eps", default="0.1")
    parser.add_argument("--limit", type=int, default=1000)
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"no case is called {unknown.pop()!r}")
    torch.set_num_threads(1)
    if options.model:
        case = Case(str(options.model), options.limit, ThreatModel.parse(options.eps))
        x, y = first_test_images(options.dataset, options.data_dir, case.images)
        sys.exit(
            not compare(case.model, case, rb.load_model(options.model), x, y, rerun=True, seeds=options.seeds)
        )
    met = [
        compare(
            name,
            case,
            *(part.to(options.device) for part in reference_case(case.model, options.data_dir, case.images)),
            options.rerun,
            options.seeds,
        )
        for name, case in CASES.items()
        if name in (options.cases or CASES)
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
