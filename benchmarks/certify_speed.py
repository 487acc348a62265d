"""`rb.certify` beside auto_LiRPA's CROWN, on one thread.

auto_LiRPA's release on PyPI does not import, so put a checkout of it on PYTHONPATH.
"""

import argparse
import time
from pathlib import Path

import torch
from torch import Tensor, nn

import robustbench_nas as rb
from benchmarks.reference_models import reference_case

CASES = {"convex": (0.1, 500), "wk17a": (0.1, 500), "resnet2b": (2 / 255, 200)}
BATCH = {"convex": 50, "wk17a": 50, "resnet2b": 2}


def by_crown(model: nn.Module, x: Tensor, y: Tensor, eps: float, batch_size: int) -> Tensor:
    """It too spends nothing on images that are wrong already."""
    from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm

    bounded, proved = BoundedModule(model, x[:1]), model(x).argmax(1) == y
    for rows in proved.nonzero()[:, 0].split(batch_size):
        box = PerturbationLpNorm(x_L=(x[rows] - eps).clamp(0, 1), x_U=(x[rows] + eps).clamp(0, 1))
        leads = torch.stack(
            [torch.eye(10)[label] - torch.eye(10)[torch.arange(10) != label] for label in y[rows]]
        )
        with torch.no_grad():
            lower, _ = bounded.compute_bounds(
                (BoundedTensor(x[rows], box),), C=leads, method="CROWN", bound_upper=False
            )
        proved[rows] = (lower > 0).all(1)
    return proved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--only", choices=CASES, action="append")
    parser.add_argument("--limit", type=int, help="Fewer images.")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name in arguments.only or CASES:
        eps, count = CASES[name]
        model, x, y = reference_case(name, arguments.data_dir, arguments.limit or count)
        start = time.process_time()
        ours, middle = rb.certify(model, x, y, eps=eps), time.process_time()
        theirs, end = by_crown(model, x, y, eps, BATCH[name]), time.process_time()
        print(
            f"{name}, {len(x)} images: rbnas proves {int(ours.sum())} in {middle - start:.1f} s, "
            f"and CROWN {int(theirs.sum())} in {end - middle:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
