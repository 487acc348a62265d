"""Each feature's whole call, through Python and the command, beside a peer or its bare arithmetic.

python -m benchmarks.whole_calls --data-dir DIR [--size small|large] [FEATURE]...

Times are CPU seconds on one thread. A command's peer also pays for starting Python and importing torch.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torchattacks
from torch import Tensor, nn
from torch.nn import functional

import robustbench_nas as rb
from benchmarks.cascade_accuracy import Counted
from benchmarks.reference_models import DATASETS, first_test_images, reference_case

MODELS, EPS = Path(__file__).with_name("reference_models.py"), 8 / 255
NETWORK, CAP, BATCH, TRIALS = "fastnet:width=0.4", 4.5e6, 64, 4


class Feature(NamedTuple):
    call: Callable[[], object]
    peer: Callable[[], object]
    command: str | None = None


def bare_passes(model: nn.Module, x: Tensor, y: Tensor) -> None:
    """As many passes as the last call made, half of them backward, in full batches."""
    for rows in (torch.arange(Counted.passes // 2) % len(x)).split(BATCH):
        batch = x[rows].requires_grad_()
        torch.autograd.grad(functional.cross_entropy(model(batch), y[rows]), batch)


def plain_training(data_dir: Path, images: int) -> None:
    model, (x, y) = rb.create_model(NETWORK, dataset="cifar10"), first_test_images("cifar10", data_dir, BATCH)
    optimizer = torch.optim.Adam(model.train().parameters())
    for _ in range(images // BATCH):
        start = (x + EPS * (2 * torch.rand_like(x) - 1)).requires_grad_()
        (gradient,) = torch.autograd.grad(functional.cross_entropy(model(start), y), start)
        x_adv = (start.detach() + 1.25 * EPS * gradient.sign()).clamp(x - EPS, x + EPS).clamp(0, 1)
        optimizer.zero_grad()
        functional.cross_entropy(model(x_adv), y).backward()
        optimizer.step()


def features(data_dir: Path, is_large: bool, folder: Path) -> dict[str, Feature]:
    count, images = (128, 40_000) if is_large else (4, 8000)
    model, x, y = reference_case("resnet2b", data_dir, count)
    deep = reference_case("resnet20", data_dir, 1)[0]

    def evaluating(flags: str, name: str = "resnet2b") -> str:
        return f"evaluate {MODELS}:published:name={name} --dataset {DATASETS[name]} --limit {count} {flags}"

    def counted(call: Callable[..., Any], flags: str, **keys: Any) -> Feature:
        return Feature(
            partial(call, Counted(model), x, y, **keys), partial(bare_passes, model, x, y), evaluating(flags)
        )

    pgd = partial(torchattacks.PGD(deep, EPS, EPS / 2, 5), x, y)
    problem: dict[str, Any] = {"dataset": "cifar10", "eps": EPS, "data_dir": data_dir, "progress": False}
    length = {"train.epochs": 1, "train.epoch_images": images, "train.batch_size": BATCH}
    trials = {"search.trials": TRIALS, "search.epoch_images": images // TRIALS}
    trials |= {"search.space": f"residual:max_multiply_adds={CAP}"}
    flags = {
        name: " ".join(f"--set {key}={value}" for key, value in keys.items())
        for name, keys in (("train", length), ("search", trials))
    }
    where = f"--dataset cifar10 --eps 8/255 --out {folder}"
    return {
        "pgd": Feature(
            partial(rb.evaluate, deep, x, y, eps=EPS, attacks="pgd:steps=5"),
            pgd,
            evaluating("--eps 8/255 --attack pgd:steps=5", "resnet20"),
        ),
        "attack-object": Feature(partial(rb.create_attack("pgd:steps=5", eps=EPS), deep, x, y), pgd),
        "cascade": counted(rb.evaluate, "--eps 2/255", eps=2 / 255),
        "l0": counted(rb.evaluate, "--eps l0:3", eps=3, norm="l0"),
        "patch": counted(rb.evaluate, "--eps patch:3", eps=3, norm="patch"),
        "distances": counted(rb.distances, "--eps 2/255 --attack fgsm --distances"),
        "smoothing": counted(
            rb.certify, "--eps l2:0.1 --sigma 0.1 --attack fgsm", eps=0.1, norm="l2", sigma=0.1
        ),
        "train": Feature(
            partial(rb.train, NETWORK, defense="fgsm-rs", set=length, **problem),
            partial(plain_training, data_dir, images),
            f"train {NETWORK} --defense fgsm-rs {where} {flags['train']}",
        ),
        "search": Feature(
            partial(rb.search, set=trials, **problem),
            partial(plain_training, data_dir, images),
            f"search {where} {flags['search']}",
        ),
        "export": Feature(
            partial(rb.export_model, deep, folder / "ours.pt2", shape=x.shape[1:]),
            lambda: torch.export.save(torch.export.export(deep, (x,)), folder / "plain.pt2"),
        ),
    }


def seconds(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def seconds_of_python(*words: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *words], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*")
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--size", choices=["small", "large"], default="small")
    given = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    start = seconds_of_python("-c", "import torch, torchvision")
    with tempfile.TemporaryDirectory() as folder:
        for name, (call, peer, command) in features(
            given.data_dir, given.size == "large", Path(folder)
        ).items():
            if name not in (given.features or [name]):
                continue
            Counted.passes = 0
            ours, theirs = seconds(call), seconds(peer)
            line = f"{name:14} Python {ours:6.2f} s, peer {theirs:6.2f} s, {ours / max(theirs, 1e-3):5.2f}x"
            if command:
                whole = seconds_of_python(
                    "-m", "robustbench_nas", *command.split(), f"--data-dir={given.data_dir}"
                )
                line += f"; command {whole:5.1f} s, {whole / (start + theirs):4.2f}x"
            print(line, flush=True)


if __name__ == "__main__":
    main()
