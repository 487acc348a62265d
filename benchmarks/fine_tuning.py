"""Fine-tuning a published ResNet-18 on few images of unequal classes: our defaults beside a plain script.

    python -m benchmarks.fine_tuning --data-dir DIR --seed 0 1 2

Both train for 12 epochs on 200, 70 and 30 CIFAR-10 images of three classes, at 64 x 64 and 4/255, with two
attack steps. They are judged on 100 images of each class, clean and under PGD-10.
"""

import argparse
import time
from pathlib import Path
from statistics import fmean
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import robustbench_nas as rb
from robustbench_nas.data.datasets import load_split, open_dataset, resolve_dataset
from robustbench_nas.runtime.devices import hardware_name

MODEL, EPS, EPOCHS, SIZES, JUDGED, BATCH = "resnet18.a1_in1k", 4 / 255, 12, (200, 70, 30), 100, 32


def images_of(
    data_dir: Path,
    split: Literal["train", "test"],
    classes: list[int],
    sizes: tuple[int, ...],
    skipped: int = 0,
) -> tuple[Tensor, Tensor]:
    images = load_split(open_dataset(resolve_dataset("cifar10"), data_dir), split, None)
    by_class = [
        (images.labels == label).nonzero()[skipped:, 0][:size]
        for label, size in zip(classes, sizes, strict=True)
    ]
    rows = torch.cat(by_class)
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return F.interpolate(images.batch(rows, "cpu"), 64, mode="bilinear"), labels


def ours(x: Tensor, y: Tensor, seed: int) -> nn.Module:
    keys = {"defense": "pgd:steps=2", "set": {"train.epochs": EPOCHS}, "device": "cpu", "progress": False}
    return rb.train(f"timm:{MODEL}", dataset=(x, y), eps=EPS, seed=seed, **keys)


def plain(x: Tensor, y: Tensor, seed: int) -> nn.Module:
    """AdamW at 0.001, balanced batches, and two steps of eps from a random start."""
    torch.manual_seed(seed)
    model = rb.create_model(f"timm:{MODEL},pretrained=true", dataset=(x, y), seed=seed).train()
    optimizer = torch.optim.AdamW(model.parameters(), 0.001)
    for _ in range(EPOCHS):
        for rows in torch.multinomial(1 / y.bincount()[y], len(y), replacement=True).split(BATCH):
            clean = x[rows]
            attacked = (clean + EPS * (2 * torch.rand_like(clean) - 1)).clamp(0, 1)
            for _ in range(2):
                loss = F.cross_entropy(model(attacked.requires_grad_()), y[rows])
                moved = attacked.detach() + EPS * torch.autograd.grad(loss, attacked)[0].sign()
                attacked = moved.clamp(clean - EPS, clean + EPS).clamp(0, 1)
            optimizer.zero_grad()
            F.cross_entropy(model(attacked), y[rows]).backward()
            optimizer.step()
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--seed", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--classes", type=int, nargs=3, default=[0, 1, 2])
    parser.add_argument("--held-out", action="store_true", help="Judge on other training images, for tuning.")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    x, y = images_of(arguments.data_dir, "train", arguments.classes, SIZES)
    split, skipped = ("train", max(SIZES)) if arguments.held_out else ("test", 0)
    judged = images_of(arguments.data_dir, split, arguments.classes, (JUDGED,) * len(SIZES), skipped)
    for train in (ours, plain):
        figures = []
        for seed in arguments.seed:
            started = time.process_time()
            model = train(x, y, seed)
            seconds = time.process_time() - started
            result = rb.evaluate(model, *judged, eps=EPS, attacks=["pgd:steps=10"], device="cpu")
            figures.append((100 * result.clean_accuracy, 100 * result.robust_accuracy, seconds))
        clean, robust, seconds = map(fmean, zip(*figures, strict=True))
        by_seed = ", ".join(f"{one[0]:.1f} / {one[1]:.1f}" for one in figures)
        print(
            f"{train.__name__}: {clean:.1f} clean, {robust:.1f} under PGD-10, {seconds:.0f} s ({by_seed})",
            flush=True,
        )
    print(f"CPU seconds on one thread of {hardware_name(torch.device('cpu'))}.")


if __name__ == "__main__":
    main()
